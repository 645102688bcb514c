"""Selects the rows of a training mix to train on, and learns their vocabulary.

With millions of rows this takes minutes, so the result is kept in the node's cache.
"""

import hashlib
import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pyarrow as pa

from panurge.config.schema.job import Job
from panurge.config.version import get_source_version
from panurge.data.row_hashes import RowHashes
from panurge.data.shards.checksums import compute_files_digest
from panurge.data.shards.dataset import Mix
from panurge.data.shards.input_cache import get_cached_directory
from panurge.data.validation import get_text_fields
from panurge.planning.datasets import Dataset, TrainingPart
from panurge.planning.model_sources import ModelSource
from panurge.storage.hashing import compute_value_digest
from panurge.storage.manifest import list_files
from panurge_models.audio.io import MIN_SAMPLES, SAMPLE_RATE, count_samples_at_speed
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.errors import InputError
from panurge_models.inference.bundle import HASHES_FILE, read_vocabulary
from panurge_models.kinds import KINDS, Vocabulary
from panurge_models.settings import ModelSettings
from panurge_models.steno.settings import StenoSettings
from panurge_models.text.languages import FRENCH
from panurge_models.text.normalization import find_language_dependent_text, require_language

# The contents of a cache entry, besides `HASHES_FILE`.
_UNUSABLE_ROWS_FILE = "left_out.json"
_VOCABULARY_DIRECTORY = "vocabulary"
_NEUTRAL_TARGETS_MARKER = "neutral_targets"

_EXCLUSION_REASONS = {
    "unreadable": "with audio that cannot be read",
    "silent": "with silent audio",
    "overlap": "that recur in dev or test",
}

type _RowsByReason = dict[str, list[int]]


@dataclass(frozen=True)
class TrainingSet:
    """The rows of a training mix that a stage trains on.

    Attributes:
        rows: The indices of those rows in the mix.
        excluded_rows: The indices of all other rows, by the reason for their exclusion.
        vocabulary: The contents of the vocabulary's files, by name.
        hash_files: The file that has the hashes of `rows`, by its digest.
        has_neutral_targets: Whether a Sténo's targets are normalized without French rules, which would change them.
    """

    rows: np.ndarray
    excluded_rows: _RowsByReason
    vocabulary: dict[str, bytes]
    hash_files: dict[str, Path]
    has_neutral_targets: bool


def configure_targets(settings: ModelSettings, has_neutral_targets: bool) -> ModelSettings:
    if has_neutral_targets and isinstance(settings, StenoSettings):
        return settings.copy_with_neutral_targets()
    return settings


def load_vocabulary(
    settings: ModelSettings, model_source: ModelSource, has_neutral_targets: bool, files: dict[str, bytes]
) -> Vocabulary:
    """Parse the vocabulary `files` of a model with `settings`, as its workers will."""
    local_settings = _resolve_settings(settings, model_source, has_neutral_targets)
    return _get_vocabulary_class(settings)(local_settings, files)


def select_training_set(
    job: Job, dataset: Dataset, model_source: ModelSource, fixed_vocabulary: dict[str, bytes] | None
) -> TrainingSet:
    """Exclude the rows of `dataset` that `job` cannot train on, and learn a vocabulary from the others.

    `fixed_vocabulary` is that of an earlier stage, or of an initial model of the same kind. If it is given, no
    vocabulary is learned.
    """
    split = dataset.splits["train"]
    excluded_rows = _find_invalid_rows(job, dataset)
    # An initial model of another kind may contribute some of the vocabulary's files.
    inherited_files = {}
    if fixed_vocabulary is None and (initial_settings := model_source.initial_settings):
        initial_files = read_vocabulary(model_source.directory, initial_settings)
        inherited_files = job.model.get_inherited_files(initial_settings, initial_files)

    def fill_entry(directory: Path) -> None:
        rows = _list_remaining_rows(len(split.rows), excluded_rows).tolist()
        is_neutral = isinstance(job.model, StenoSettings) and _needs_neutral_targets(job.model, dataset, rows)
        if is_neutral:
            (directory / _NEUTRAL_TARGETS_MARKER).touch()

        files = fixed_vocabulary
        if files is None:
            files = inherited_files | _get_vocabulary_class(job.model).learn(
                _resolve_settings(job.model, model_source, is_neutral),
                [dataset.utterances[row] for row in rows],
                model_source.encoder,
                model_source.directory,
            )
        (directory / _VOCABULARY_DIRECTORY).mkdir()
        for name, data in files.items():
            (directory / _VOCABULARY_DIRECTORY / name).write_bytes(data)

        vocabulary = load_vocabulary(job.model, model_source, is_neutral, files)
        unusable_rows = _find_unusable_rows(vocabulary, dataset, rows, model_source.encoder, job.train.augment.speeds)
        (directory / _UNUSABLE_ROWS_FILE).write_text(json.dumps(unusable_rows))

        index = _select_distinct_rows(split, _list_remaining_rows(len(split.rows), excluded_rows | unusable_rows))
        hashes = RowHashes.from_index(index, get_text_fields(job.model.purpose.reference), include_sentences=True)
        hashes.write_file(directory / HASHES_FILE)

    cache_key = [
        get_source_version(),
        split.fingerprint,
        excluded_rows,
        job.model.to_record(),
        [pin.revision for pin in model_source.pins.values()],
        model_source.encoder.model_dump(),
        {name: hashlib.sha256(data).hexdigest() for name, data in (fixed_vocabulary or inherited_files).items()},
        job.train.augment.speeds,
        [part.language for part in dataset.training_parts],
    ]
    entry = get_cached_directory(compute_value_digest(cache_key, 32), fill_entry)
    all_excluded_rows = excluded_rows | json.loads((entry / _UNUSABLE_ROWS_FILE).read_bytes())
    hashes_path = entry / HASHES_FILE
    return TrainingSet(
        rows=_list_remaining_rows(len(split.rows), all_excluded_rows),
        excluded_rows=all_excluded_rows,
        vocabulary={name: path.read_bytes() for name, path in list_files(entry / _VOCABULARY_DIRECTORY).items()},
        hash_files={compute_files_digest({HASHES_FILE: hashes_path}): hashes_path},
        has_neutral_targets=(entry / _NEUTRAL_TARGETS_MARKER).exists(),
    )


def _get_vocabulary_class(settings: ModelSettings) -> type[Vocabulary]:
    return resolve_name(KINDS[settings.kind].vocabulary)


def _resolve_settings(settings: ModelSettings, model_source: ModelSource, has_neutral_targets: bool) -> ModelSettings:
    return configure_targets(settings.with_part_directories(model_source.part_directories), has_neutral_targets)


def _needs_neutral_targets(settings: StenoSettings, dataset: Dataset, rows: list[int]) -> bool:
    """Return whether French rules would change a target among `rows` that is not French."""
    form = settings.target_form
    rows_by_part: dict[TrainingPart, list[int]] = {}
    start = 0
    for part in dataset.training_parts:
        end = start + part.row_count
        rows_by_part.setdefault(part, rows[bisect_left(rows, start) : bisect_left(rows, end)])
        start = end

    def find_dependent_corpus(is_french: bool) -> str | None:
        """Return a French or a non-French corpus whose targets depend on the normalization."""
        corpus_uri = None
        for part, part_rows in rows_by_part.items():
            if (part.language == FRENCH) != is_french:
                continue
            transcripts = (dataset.utterances[row].transcript for row in part_rows)
            if text := find_language_dependent_text(transcripts, form):
                require_language(part.language, [text], form, part.corpus_uri, "data.language")
                corpus_uri = part.corpus_uri
        return corpus_uri

    other_corpus = find_dependent_corpus(is_french=False)
    if other_corpus and (french_corpus := find_dependent_corpus(is_french=True)):
        raise InputError(
            f"{french_corpus} needs French rules for its targets, which would change those of {other_corpus}, and a "
            "Sténo has one normalization. Train on them in separate stages, or write their numbers as words."
        )
    return other_corpus is not None


def _select_distinct_rows(split: Mix, rows: np.ndarray) -> pa.Table:
    """Return `rows` of the mix's index. A corpus that the mix repeats is listed once."""
    tables: dict[str, pa.Table] = {}
    start = 0
    for part in split.parts:
        end = start + len(part.rows)
        if part.fingerprint not in tables:
            tables[part.fingerprint] = part.index.take(rows[(rows >= start) & (rows < end)] - start)
        start = end
    return pa.concat_tables(tables.values())


def _find_invalid_rows(job: Job, dataset: Dataset) -> _RowsByReason:
    """Return the training rows that are outside the duration limits of `job`, or that have a problem."""
    data = job.data
    seconds = dataset.splits["train"].samples / SAMPLE_RATE
    reasons = dict.fromkeys(np.flatnonzero(seconds < data.min_seconds).tolist(), f"shorter than {data.min_seconds:g} s")
    reasons |= dict.fromkeys(np.flatnonzero(seconds > data.max_seconds).tolist(), f"longer than {data.max_seconds:g} s")
    no_text_reason = f"with no {job.model.purpose.reference}"
    for row, problem in dataset.bad_rows.items():
        # An unreadable row has no samples, and must not be reported as too short.
        if row not in reasons or problem.kind == "unreadable":
            reasons[row] = _EXCLUSION_REASONS.get(problem.kind, no_text_reason)

    rows_by_reason = defaultdict(list)
    for row in sorted(reasons):
        rows_by_reason[reasons[row]].append(row)
    return dict(rows_by_reason)


def _find_unusable_rows(
    vocabulary: Vocabulary, dataset: Dataset, rows: list[int], encoder: EncoderSpec, speeds: Sequence[float]
) -> _RowsByReason:
    """Return the `rows` that `vocabulary` rejects at the highest of `speeds`, where they have the fewest frames."""
    sample_counts = np.maximum(count_samples_at_speed(dataset.splits["train"].samples, max(speeds)), MIN_SAMPLES)
    frame_counts = encoder.frames(sample_counts).tolist()
    rows_by_reason = defaultdict(list)
    for row in rows:
        if reason := vocabulary.why_unusable(
            dataset.utterances[row], int(frame_counts[row]), encoder.frames_per_second
        ):
            rows_by_reason[reason].append(row)
    return dict(rows_by_reason)


def _list_remaining_rows(row_count: int, excluded_rows: _RowsByReason) -> np.ndarray:
    is_kept = np.ones(row_count, bool)
    for rows in excluded_rows.values():
        is_kept[rows] = False
    if not is_kept.any():
        counts = ", ".join(f"{len(rows)} {reason}" for reason, rows in excluded_rows.items())
        raise InputError(f"No training utterance is left: {counts}.")
    return np.flatnonzero(is_kept)
