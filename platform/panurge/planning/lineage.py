"""Checks a job's dev and test sets against the training data of the model that `model.init_from` names."""

from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

from panurge.config.error_locations import annotate_error_location
from panurge.data.row_hashes import RowHashes
from panurge.data.types import Problem, format_problems
from panurge.data.validation import find_trained_rows, get_text_fields
from panurge.planning.datasets import Dataset
from panurge.planning.trial_id import Stage
from panurge.results.schemas import LineageCheck
from panurge_models.errors import InputError

_MAX_EXAMPLE_COUNT = 10


class LineageChecker:
    """Memoizes each comparison of a scored set with a training set, which a job's configurations share."""

    def __init__(self) -> None:
        self._trained_rows: dict[tuple[object, ...], dict[int, str]] = {}
        self._is_redacted = cache(lambda path: RowHashes.read_file(path).is_redacted)

    def check_stages(self, stages: list[Stage]) -> LineageCheck | None:
        """Compare the scored sets of all `stages` with the lineage of the initial model, if there is one.

        Raises:
            InputError: That model was trained on a scored row, and `data.keep` does not have `overlap`.
        """
        model_source = stages[0].model_source
        configuration = stages[0].configuration
        if not model_source.initial_settings:
            return None
        fields = get_text_fields(configuration.job.model.purpose.reference)
        hash_paths = model_source.lineage_files.values()
        with annotate_error_location(configuration, "model.init_from"):
            # The inner dicts are ordered sets: stages may share a scored set.
            problems_by_set: dict[str, dict[Problem, None]] = {}
            for stage in stages:
                for name in stage.dataset.scored_sets:
                    if problems := self._find_overlaps(stage.dataset, name, fields, hash_paths):
                        problems_by_set.setdefault(name, {}).update(dict.fromkeys(problems))
            check = LineageCheck(
                is_complete=model_source.is_lineage_complete,
                has_redacted_hashes=any(map(self._is_redacted, hash_paths)),
                overlap_counts={name: len(problems) for name, problems in problems_by_set.items()},
            )
            if problems_by_set and "overlap" not in configuration.job.data.keep:
                all_problems = [problem for problems in problems_by_set.values() for problem in problems]
                raise InputError(
                    f"The model that model.init_from names was trained on {check.describe_overlaps()}, so the scores "
                    "would be inflated. Train that model with these sets in its data.test, or set "
                    f"data.keep: [overlap]. The first rows:\n{format_problems(all_problems[:_MAX_EXAMPLE_COUNT])}",
                    key="model.init_from",
                )
        return check

    def _find_overlaps(
        self, dataset: Dataset, name: str, fields: Collection[str], hash_paths: Iterable[Path]
    ) -> list[Problem]:
        """Return a problem for each scored row of the set `name` whose audio or `fields` are in any of `hash_paths`."""
        scored_set = dataset.scored_sets[name]
        index = dataset.splits[name].parts[0].index
        fields_by_row: dict[int, str] = {}
        for path in hash_paths:
            key = (path, scored_set.key, *fields)
            if key not in self._trained_rows:
                self._trained_rows[key] = find_trained_rows(scored_set.utterances, index, fields, path)
            fields_by_row |= self._trained_rows[key]
        scored_rows = dataset.scored_rows.get(name)
        return [
            Problem(scored_set.utterances[row].location, f"its {field} was trained on.", name, "overlap")
            for row, field in sorted(fields_by_row.items())
            if scored_rows is None or row in scored_rows
        ]
