"""Labels a corpus' audio with jobs/labelling/prompts.yaml, and scores kept and dropped clips against its transcripts.

The corpus has one file per utterance, under clips/. A file that is cut into several clips is counted separately,
because those clips have no transcripts. Nothing is held out, so that every file is transcribed. The last line says how
many of the kept clips of dev and test would have been dropped for their text alone.
"""

import argparse
import json
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import jiwer
import numpy as np

from panurge.config.label_loading import load_label_job
from panurge.data.registry import read_corpus
from panurge.labelling.pipeline import format_label_record
from panurge.labelling.run import run_labelling
from panurge.lm.decontamination import HeldOutIndex
from panurge_models.text.french import normalize_spoken

JOB_PATH = Path(__file__).parents[1] / "jobs/labelling/prompts.yaml"
BOOTSTRAP_SAMPLE_COUNT = 10_000

type Clip = dict[str, Any]


def read_clips(output_directory: Path) -> list[Clip]:
    """Return the kept and the dropped clips. Only a dropped clip has a `reason`."""
    paths = [output_directory / "train.jsonl", output_directory / "dropped.jsonl"]
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def group_by_outcome(clips: list[Clip]) -> dict[str, list[Clip]]:
    """Return overlapping groups of `clips`, by whether and why they were dropped."""
    groups = defaultdict(list)
    for clip in clips:
        groups["all"].append(clip)
        if "reason" not in clip:
            groups["kept"].append(clip)
            continue
        groups["dropped"].append(clip)
        groups[f"dropped: {clip['reason']}"].append(clip)
        if "teacher" in clip["reason"]:
            groups["dropped by the teachers"].append(clip)
    return groups


def format_error_rates(clips: list[Clip], reference_by_source: dict[str, str]) -> str:
    """Describe the WER of `clips`, with its 95% bootstrap interval, their CER, and the first teacher's WER."""
    references = [reference_by_source[clip["source"]] for clip in clips]
    hypotheses = [normalize_spoken(clip["text"]) for clip in clips]
    first_teacher_hypotheses = [normalize_spoken(clip["first_teacher"]) for clip in clips]
    word_counts = np.array([len(reference.split()) for reference in references])
    error_counts = np.array([jiwer.wer(*pair) for pair in zip(references, hypotheses, strict=True)]) * word_counts
    samples = np.random.default_rng(0).integers(len(clips), size=(BOOTSTRAP_SAMPLE_COUNT, len(clips)))
    low, high = 100 * np.quantile(error_counts[samples].sum(1) / word_counts[samples].sum(1), [0.025, 0.975])
    return (
        f"{len(clips)} clips, {word_counts.sum()} words, WER {100 * error_counts.sum() / word_counts.sum():.1f} "
        f"({low:.1f} to {high:.1f}), CER {100 * jiwer.cer(references, hypotheses):.1f}; "
        f"the first teacher's WER is {100 * jiwer.wer(references, first_teacher_hypotheses):.1f}"
    )


def print_text_overlap(kept_clips: list[Clip], held_out_transcripts: dict[str, str]) -> None:
    """Print how many clips of dev and test the text filter would drop. `held_out_transcripts` is by audio path."""
    index = HeldOutIndex(held_out_transcripts.values(), "fr")
    held_out_clips = [clip for clip in kept_clips if clip["source"] in held_out_transcripts]
    overlap_count = sum(
        any(index.find_overlaps([normalize_spoken(clip[key])])[0] for key in ("text", "first_teacher"))
        for clip in held_out_clips
    )
    print(f"Of {len(held_out_clips)} kept clips of dev and test, {overlap_count} overlap by their text")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", metavar="CORPUS", type=Path)
    parser.add_argument("storage", metavar="OUT", type=Path)
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="overrides of the job's keys")
    arguments = parser.parse_args()
    corpus = arguments.corpus.resolve()
    overrides = [f"label.recordings={corpus / 'clips'}", "label.held_out=[]", f"storage={arguments.storage.resolve()}"]
    start_time = time.monotonic()
    record = run_labelling(load_label_job(JOB_PATH, [*overrides, *arguments.overrides]))
    print(f"{format_label_record(record)}\n\n{time.monotonic() - start_time:.0f} s")

    splits = read_corpus(corpus).splits
    reference_by_source = {
        utterance.audio: normalize_spoken(utterance.transcript) for split in splits.values() for utterance in split
    }
    clips = read_clips(Path(record.output))
    clip_counts = Counter(clip["source"] for clip in clips)
    groups = group_by_outcome([clip for clip in clips if "first_teacher" in clip and clip_counts[clip["source"]] == 1])
    for name, group in sorted(groups.items()):
        print(f"{name}: {format_error_rates(group, reference_by_source)}")
    print(f"{sum(count > 1 for count in clip_counts.values())} files were cut into several clips, and are not scored")
    held_out_transcripts = {utterance.audio: utterance.transcript for utterance in splits["dev"] + splits["test"]}
    print_text_overlap(groups["kept"], held_out_transcripts)


if __name__ == "__main__":
    main()
