"""Writes the labelled corpus. train.jsonl is written last, so the corpus is complete once it is readable."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from pydantic import BaseModel

from panurge.data.executors import MapFunction, batch_by_weight
from panurge.data.registry import ABOUT_FILE_NAME
from panurge.data.shards.audio_loading import AUDIO_PLACEHOLDER, Cut, decode_cuts
from panurge.data.shards.flac import encode_flac
from panurge.labelling.filtering import LabelledClip, Outcome
from panurge.labelling.sources import DIGEST_LENGTH, Source
from panurge.results.records import read_record
from panurge.storage.base import Store
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.errors import InputError
from panurge_models.records import Record

RECORD_KEY = "label.json"
DROPPED_KEY = "dropped.jsonl"
_MANIFEST_KEY = "train.jsonl"
_CLIP_KEY = re.compile(r"audio/[0-9a-f]{2}/(?P<source_key>[0-9a-f]{20})-\d+-\d+\.flac")
# An interrupted write check leaves such a key.
_WRITE_CHECK_KEY = re.compile("probe-[0-9a-f]{32}")
_CLIPS_PER_TASK = 256


class OutcomeTotals(BaseModel):
    clips: int = 0
    hours: float = 0


class LabelRecord(Record):
    """The content of label.json."""

    name: str
    model_labelled: bool = True
    output: str = ""
    settings: dict[str, Any] = {}
    models: dict[str, str] = {}
    """The revision of each model, by name."""
    outcomes: dict[str, OutcomeTotals] = {}
    """The kept audio, then the dropped audio by reason. The hours sum to the duration of all decoded sources."""
    restored: int = 0
    """The number of clips that the LLM punctuated."""
    copies: int = 0
    """The number of inputs that were skipped as duplicates."""
    unreadable: list[str] = []
    manifests: list[str] = []
    """The SHA-256 of every train.jsonl that this job has written or was about to write."""

    @property
    def kept_clip_count(self) -> int:
        return self.outcomes[Outcome.KEPT].clips


class _ClipFile(NamedTuple):
    key: str
    start: int
    end: int


def check_output_ownership(output: Store, job_name: str) -> LabelRecord:
    """Raise InputError if writing to `output` would overwrite files that the job `job_name` did not write.

    Returns the job's stored record, or an empty one.
    """
    advice = "label.output to a new directory."
    record = read_record(output, RECORD_KEY, LabelRecord)
    if record is None:
        if not all(map(_WRITE_CHECK_KEY.fullmatch, output.list_keys(""))):
            raise InputError(f"{output.uri} is not empty. Set {advice}")
        return LabelRecord(name=job_name)
    if record.name != job_name:
        raise InputError(f"{output.uri} is the output of the job {record.name}. Set {advice}")
    manifest = output.read(_MANIFEST_KEY)
    if manifest is not None and hashlib.sha256(manifest).hexdigest() not in record.manifests:
        raise InputError(f"{output.uri}/{_MANIFEST_KEY} was edited. Remove it, or set {advice}")
    return record


def check_no_source_removed(output: Store, sources: Iterable[Source]) -> None:
    """Raise InputError if `output` has clips of a recording that is not in `sources`: they cannot be regenerated."""
    stored_source_keys = {
        match["source_key"] for key in output.list_keys("audio") if (match := _CLIP_KEY.fullmatch(key))
    }
    removed_count = len(stored_source_keys - {source.key for source in sources})
    if removed_count:
        noun = "recording" if removed_count == 1 else "recordings"
        raise InputError(
            f"{output.uri} has the clips of {removed_count} {noun} that the job no longer finds. "
            "Restore the missing files, or set label.output to a new directory."
        )


def write_corpus(
    output: Store, record: LabelRecord, clips: Sequence[LabelledClip], description: str, executor: MapFunction
) -> None:
    """Write the kept `clips` and their manifest to `output`, and delete stored clips that are no longer kept.

    Args:
        record: Written as label.json, after its `manifests` is updated.
        description: The text of about.txt.
        executor: Runs the tasks that encode the audio.
    """
    previous_record = check_output_ownership(output, record.name)
    # Claim the output first, so that an interrupted run does not leave clips without an owner.
    output.write(RECORD_KEY, previous_record.to_bytes())

    kept = [clip for clip in clips if clip.outcome is Outcome.KEPT]
    stored_keys = set(output.list_keys("audio"))
    files_by_cut: dict[Cut, list[_ClipFile]] = defaultdict(list)
    for clip in kept:
        clip_file = _describe_clip_file(clip)
        if clip_file.key not in stored_keys:
            files_by_cut[clip.source.cut].append(clip_file)
    tasks = list(batch_by_weight(files_by_cut.items(), lambda item: len(item[1]) / _CLIPS_PER_TASK))
    list(executor(partial(_write_clip_files, output), tasks))

    manifest = _encode_json_lines(map(_build_manifest_row, kept))
    record.manifests = list(dict.fromkeys([*previous_record.manifests, hashlib.sha256(manifest).hexdigest()]))
    dropped_rows = (_build_row(clip) | {"reason": clip.outcome} for clip in clips if clip.outcome is not Outcome.KEPT)
    output.write(RECORD_KEY, record.to_bytes())
    output.write(DROPPED_KEY, _encode_json_lines(dropped_rows))
    output.write(ABOUT_FILE_NAME, f"{description}\n".encode())
    output.write(_MANIFEST_KEY, manifest)

    for key in stored_keys - {_describe_clip_file(clip).key for clip in kept}:
        if _CLIP_KEY.fullmatch(key):
            output.delete(key)


def _describe_clip_file(labelled: LabelledClip) -> _ClipFile:
    source_key = labelled.source.key
    clip = labelled.clip
    key = f"audio/{source_key[:2]}/{source_key}-{clip.start}-{clip.samples}.flac"
    return _ClipFile(key, clip.start, clip.start + clip.samples)


def _write_clip_files(output: Store, task: list[tuple[Cut, list[_ClipFile]]]) -> None:
    for index, audio in decode_cuts([cut for cut, _ in task]):
        cut, clip_files = task[index]
        if audio.error:
            raise InputError(audio.error.replace(AUDIO_PLACEHOLDER, cut.audio))
        for clip_file in clip_files:
            output.write(clip_file.key, encode_flac(audio.pcm[clip_file.start : clip_file.end]))


def _encode_json_lines(rows: Iterable[dict[str, Any]]) -> bytes:
    return "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows).encode(errors="replace")


def _build_row(labelled: LabelledClip) -> dict[str, Any]:
    """Build the fields of any clip. None of them names audio, so dropped.jsonl is never detected as a corpus."""
    clip = labelled.clip
    utterance = labelled.source.utterance
    row: dict[str, Any] = {
        "duration": clip.samples / SAMPLE_RATE,
        "text": labelled.text,
        "source": utterance.location,
        "source_offset": round((utterance.offset_seconds or 0) + clip.start / SAMPLE_RATE, 3),
    }
    if clip.texts:
        row["first_teacher"] = clip.texts[0]
        row["confidence"] = clip.confidences[0]
        row["cer"] = None if labelled.cer is None else round(labelled.cer, 4)
    return row


def _build_manifest_row(labelled: LabelledClip) -> dict[str, Any]:
    source = labelled.source
    row = {
        "id": f"{source.key}-{labelled.clip.start}",
        "audio_filepath": _describe_clip_file(labelled).key,
        **_build_row(labelled),
        "speaker": source.utterance.speaker or source.file_digest[:DIGEST_LENGTH],
        "restored": labelled.is_restored,
    }
    # A transcribed clip may be only part of the utterance that the translation covers.
    if source.utterance.translation and not labelled.clip.texts:
        row["translation"] = source.utterance.translation
    return row
