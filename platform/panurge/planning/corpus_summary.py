"""The summary of `panurge corpus`. All audio is decoded, and none is stored."""

import itertools
import logging
from collections.abc import Mapping
from typing import Any

from panurge.cluster.threads import map_in_threads
from panurge.config.schema.data import Layout, Segmentation
from panurge.data.accounting import has_blind_test
from panurge.data.registry import check_column_mappings, format_layout, read_corpus
from panurge.data.shards.audio_loading import find_trimmed_rows
from panurge.data.shards.writer import SplitWriter
from panurge.data.types import Corpus, Problem
from panurge.data.validation import TEXT_FIELDS, OverlapDetector, check_bad_row_fraction, find_row_problems
from panurge.planning.data_preparation import with_progress_logging
from panurge.reports.formatting import format_columns, format_number, strip_control_characters
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

_EXAMPLE_ROWS_PER_SPLIT = 2


def summarize_corpus(
    path: str,
    segmentation: Segmentation,
    mapped_columns: Mapping[str, str],
    all_rows: bool,
    layout: Layout | None = None,
) -> dict[str, Any]:
    """Return the JSON summary of the corpus at `path`, with every row if `all_rows`, and otherwise a few examples.

    Its field `is_sound` is true if every row is readable, and too few training rows are bad to stop a job.
    """
    corpus = read_corpus(path, segmentation, mapped_columns, layout)
    check_column_mappings(corpus)
    if has_blind_test(corpus) and len(corpus.splits) > 1:
        del corpus.splits["test"]

    overlap_detector = OverlapDetector(TEXT_FIELDS)
    problems_by_split: dict[str, dict[int, Problem]] = {}
    sizes_by_split = {}
    rows_by_split = {}
    # In reverse, since train is checked against the other splits.
    for split, utterances in reversed(corpus.splits.items()):
        index = SplitWriter(utterances).inspect_audio(with_progress_logging(map_in_threads, f"Reading {split}"))
        fields = [field for field in TEXT_FIELDS if any(getattr(utterance, field) for utterance in utterances)]
        row_problems = find_row_problems(utterances, index, split, fields or TEXT_FIELDS[:1])
        if split == "train":
            overlap_problems = overlap_detector.find_overlap_problems(utterances, index)
            row_problems = dict(sorted((overlap_problems | row_problems).items()))
        else:
            overlap_detector.add_scored_set(utterances, index)
        problems_by_split[split] = row_problems

        sample_counts = index["samples"].to_numpy()
        durations = (sample_counts / SAMPLE_RATE).tolist()
        sizes_by_split[split] = {
            "utterances": len(utterances),
            "seconds": round(sum(durations), 3),
            "trimmed": len(find_trimmed_rows(utterances, sample_counts)),
        }
        max_row_count = None if all_rows else _EXAMPLE_ROWS_PER_SPLIT
        rows_by_split[split] = [
            {
                "split": split,
                "id": utterance.id,
                "duration": duration,
                "transcript": utterance.transcript,
                "translation": utterance.translation,
            }
            for utterance, duration in itertools.islice(zip(utterances, durations, strict=True), max_row_count)
        ]

    problems = corpus.problems + [problem for split in corpus.splits for problem in problems_by_split[split].values()]
    for split, utterances in corpus.splits.items():
        if not utterances:
            problems.append(Problem(corpus.uri, f"it has no {split} utterances.", split))
    is_readable = all(problem.kind != "unreadable" for problem in problems)
    return {
        "layout": corpus.layout,
        "about": corpus.about,
        "splits": {split: sizes_by_split[split] for split in corpus.splits},
        "unread": list(map(str, corpus.unread_lists)),
        "problems": list(map(str, problems)),
        "is_sound": is_readable and _has_few_bad_rows(corpus, problems_by_split.get("train", {})),
        "rows": [row for split in corpus.splits for row in rows_by_split[split]],
    }


def format_corpus_summary(summary: dict[str, Any]) -> str:
    """Render the result of `summarize_corpus` for a terminal."""
    sizes = summary["splits"]
    size_rows = [[split, size["utterances"], format_number(size["seconds"] / 3600, 2)] for split, size in sizes.items()]
    example_rows = [
        [row["split"], row["id"], format_number(row["duration"], 2), f"{row['transcript']} | {row['translation']}"]
        for row in summary["rows"]
    ]
    sections = [
        strip_control_characters(f"Layout: {format_layout(summary['layout'])}. {summary['about']}".strip()),
        format_columns(["split", "utterances", "hours"], size_rows),
        format_columns(["split", "id", "seconds", "transcript | translation"], example_rows),
    ]
    if summary["unread"]:
        sections.append("\n".join(strip_control_characters(f"Not read: {entry}") for entry in summary["unread"]))
    if trimmed_counts := [f"{size['trimmed']} in {split}" for split, size in sizes.items() if size["trimmed"]]:
        sections.append(f"Trimmed to the end of their recording: {', '.join(trimmed_counts)}")
    sections.append("\n".join(map(strip_control_characters, summary["problems"])) or "No problems.")
    return "\n\n".join(sections)


def _has_few_bad_rows(corpus: Corpus, training_problems: dict[int, Problem]) -> bool:
    """Return whether the default `data.max_bad_share` allows `training_problems`."""

    def has_any_text(row: int) -> bool:
        return any(getattr(corpus.splits["train"][row], field) for field in TEXT_FIELDS)

    # A row that lacks only one of its texts is still usable by some model kinds.
    problems = (
        problem for row, problem in training_problems.items() if problem.kind != "textless" or not has_any_text(row)
    )
    try:
        check_bad_row_fraction(corpus, problems)
    except InputError:
        logger.debug("%s has too many bad training rows", corpus.uri, exc_info=True)
        return False
    return True
