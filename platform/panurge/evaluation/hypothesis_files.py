"""Reads another system's hypotheses: the output of `evaluate --out`, or a text file with one line per utterance."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from panurge.data.parsing.text import clean_text, read_lines, split_tsv_lines
from panurge.results.evaluations import EvaluationResult
from panurge_models.errors import InputError

_MAX_TEXT_FILE_BYTES = 50_000_000
_MAX_EVALUATION_BYTES = 200_000_000
_MAX_QUOTED_LENGTH = 60
# A file in which this fraction of the ids start a line was meant to be keyed by id.
_ID_PREFIX_FRACTION = 0.9


class _Row(NamedTuple):
    line_number: int
    cells: list[str]


def read_evaluation(path: Path, split: str, ids: Sequence[str], references: Sequence[str]) -> EvaluationResult:
    """Read the evaluation at `path` that covers `ids` and `references`, with its hypotheses in that order.

    `path` is a JSON file that `evaluate --out` wrote, or the directory of several.
    """
    if path.is_dir():
        json_paths = sorted(json_path for json_path in path.glob("*.json") if json_path.with_suffix(".hyp").exists())
    else:
        json_paths = [path]
    if not json_paths:
        raise InputError(f"{path} has nothing that `panurge evaluate --out` wrote.")

    expected_keys = list(zip(ids, references, strict=True))
    matches = []
    for json_path in json_paths:
        _check_file_size(json_path, _MAX_EVALUATION_BYTES, "an evaluation")
        evaluation = EvaluationResult.from_bytes(json_path.read_bytes(), str(json_path))
        # The shuffled-audio control is used only if its own file is named.
        if evaluation.shuffled_audio and path.is_dir():
            continue
        keys = [(hypothesis.id, hypothesis.reference) for hypothesis in evaluation.hypotheses]
        hypotheses_by_key = dict(zip(keys, evaluation.hypotheses, strict=True))
        # Tested first because keys may repeat, and the lookup would then return one hypothesis for all of them.
        if keys == expected_keys:
            matches.append(evaluation)
        elif hypotheses_by_key.keys() >= set(expected_keys):
            hypotheses = [hypotheses_by_key[key] for key in expected_keys]
            matches.append(evaluation.model_copy(update={"hypotheses": hypotheses}))
    if not matches:
        raise InputError(
            f"{path} was not scored on the utterances and references of {split}. "
            "Evaluate on the same split, task and segmentation, or name another --set."
        )
    if len({evaluation.system for evaluation in matches}) > 1:
        raise InputError(f"{path} has several systems' output for {split}. Name one of its .json files.")
    return matches[0]


def read_hypotheses_file(path: Path, split: str, ids: Sequence[str], set_sizes: Mapping[str, int]) -> list[str]:
    """Return one hypothesis for each of `ids`, from lines that are in that order or have an id column.

    `set_sizes` maps the job's sets to their utterance counts, to suggest another set if the line count is wrong.
    """
    _check_file_size(path, _MAX_TEXT_FILE_BYTES, "a file of hypotheses")
    lines = read_lines(path)
    rows = [
        _Row(line_number, [clean_text(cell) for cell in cells])
        for line_number, cells in enumerate(split_tsv_lines(lines, "id"), 1)
        if any(cells)
    ]
    known_ids = set(ids)
    id_columns = Counter(
        column for row in rows if len(row.cells) > 1 for column, cell in enumerate(row.cells) if cell in known_ids
    )
    if id_columns:
        id_column, _ = id_columns.most_common(1)[0]
        return _order_by_id(path, split, ids, rows, id_column)

    tabular_rows = [row for row in rows if sum(map(bool, row.cells)) > 1]
    if len(tabular_rows) > len(lines) / 2:
        row = tabular_rows[-1]
        unknown_id = row.cells[0][:_MAX_QUOTED_LENGTH]
        raise InputError(f"{path}:{row.line_number}: {unknown_id} is no id of {split}, whose first is {ids[0]}.")
    first_words = (re.split("[ ,;]", row.cells[0])[0].strip('"') for row in rows)
    if sum(word in known_ids for word in first_words) > _ID_PREFIX_FRACTION * len(ids):
        raise InputError(f"{path}: its lines start with ids. Put a tab between each id and its text.")

    while len(lines) > len(ids) and not lines[-1].strip():
        lines.pop()
    if len(lines) != len(ids):
        hints = (f" It may be for --set {name}." for name, size in set_sizes.items() if size == len(lines))
        raise InputError(
            f"{path} has {len(lines)} lines, and {split} has {len(ids)} utterances. "
            f"Give one line for each utterance, in order, or lines of ID, a tab and the text.{next(hints, '')}"
        )
    return [clean_text(line) for line in lines]


def _check_file_size(path: Path, max_bytes: int, description: str) -> None:
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is larger than {max_bytes // 10**6} MB, the limit for {description}.")


def _order_by_id(path: Path, split: str, ids: Sequence[str], rows: Sequence[_Row], id_column: int) -> list[str]:
    """Return the text of the row whose `id_column` holds each of `ids`."""
    if repeated_ids := [utterance_id for utterance_id, count in Counter(ids).items() if count > 1]:
        raise InputError(
            f"{split} has the id {repeated_ids[0]} twice, so give {path} a line for each utterance, in order."
        )
    known_ids = set(ids)
    texts_by_id: dict[str, str] = {}
    for line_number, cells in rows:
        utterance_id = cells[id_column] if id_column < len(cells) else ""
        texts = [cell for column, cell in enumerate(cells) if cell and column != id_column]
        is_header = utterance_id.lower() == "id" and utterance_id not in known_ids and not texts_by_id
        if is_header:
            continue
        location = f"{path}:{line_number}"
        quoted_id = utterance_id[:_MAX_QUOTED_LENGTH]
        if len(texts) > 1:
            raise InputError(f"{location}: it has {len(texts) + 1} columns. Keep only the id and the text.")
        if utterance_id in texts_by_id:
            raise InputError(f"{location}: {quoted_id} is listed twice.")
        if utterance_id not in known_ids:
            raise InputError(f"{location}: {quoted_id} is no id of {split}. Remove that line, or name another --set.")
        texts_by_id[utterance_id] = texts[0] if texts else ""
    if missing_ids := [utterance_id for utterance_id in ids if utterance_id not in texts_by_id]:
        raise InputError(
            f"{path} lacks {len(missing_ids)} of the {len(ids)} utterances of {split}, such as {missing_ids[0]}."
        )
    return [texts_by_id[utterance_id] for utterance_id in ids]
