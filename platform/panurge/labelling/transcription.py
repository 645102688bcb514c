"""Splits each source at its silences, transcribes the clips with both teachers, and stores the result per source."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from panurge.data.shards.audio_loading import decode_cuts
from panurge.labelling.model_loading import LabellingModel
from panurge.labelling.sources import Source
from panurge.labelling.teachers import Teacher, check_teacher_language, has_language_prompt, load_teacher
from panurge.storage.base import Store
from panurge.storage.hashing import compute_value_digest
from panurge_models.audio.chunking import split_into_blocks
from panurge_models.audio.io import DECODER_VERSION, SAMPLE_RATE, from_pcm
from panurge_models.inference.batched import run_splitting_on_oom
from panurge_models.ops.device import resolve_device
from panurge_models.records import Record
from panurge_models.text.languages import FRENCH

LABELS_PREFIX = "labels"
_CPU_BATCH_SIZE = 8
_GPU_BATCH_SIZE = 32
_CHUNK_SAMPLE_COUNT = 1 << 18


class TranscribedClip(BaseModel):
    start: int
    """The index of the clip's first sample in its source."""
    samples: int
    """The clip's length in samples."""
    texts: list[str] = []
    """One transcript for each teacher. Empty if the clip is too short to be transcribed."""
    confidences: list[float] = []


class TranscriptionResult(Record):
    samples: int = 0
    """The source's length in samples."""
    clips: list[TranscribedClip] = []
    flaw: str = ""
    """The reason why the source could not be decoded, if it could not."""


class _PendingClip(NamedTuple):
    clip: TranscribedClip
    pcm: np.ndarray


def select_batch_size() -> int:
    """Return the number of clips or texts that a model processes at once on this worker."""
    return _GPU_BATCH_SIZE if resolve_device().type == "cuda" else _CPU_BATCH_SIZE


@dataclass
class TeacherTranscriber:
    """The task that workers run on a list of sources. Without `teachers`, it only measures each source, as one clip."""

    store: Store
    teachers: Sequence[LabellingModel]
    language: str | None
    min_seconds: float
    max_seconds: float

    @cached_property
    def prefix(self) -> str:
        """The store prefix of the results. It omits the filter thresholds, so changing one transcribes nothing."""
        # If no teacher's prompt names the language, the results do not depend on it, so a constant is hashed.
        language = self.language if any(map(has_language_prompt, self.teachers)) else FRENCH
        revisions = [teacher.revision for teacher in self.teachers]
        digest = compute_value_digest([revisions, language, self.min_seconds, self.max_seconds, DECODER_VERSION])
        return f"{LABELS_PREFIX}/{digest}"

    def get_key(self, source: Source) -> str:
        return f"{self.prefix}/{source.key}.json"

    def check_teachers(self) -> None:
        """Check that every teacher supports `language`, without loading weights: the driver may lack the memory."""
        for teacher in self.teachers:
            check_teacher_language(teacher, self.language)

    def __call__(self, sources: list[Source]) -> None:
        """Store a `TranscriptionResult` for each of `sources`."""
        batch_size = select_batch_size() if self.teachers else _CPU_BATCH_SIZE
        results: dict[str, TranscriptionResult] = {}
        pending: list[_PendingClip] = []

        def flush() -> None:
            self._transcribe_clips(pending, batch_size)
            for key, result in results.items():
                self.store.write(key, result.to_bytes())
            pending.clear()
            results.clear()

        for source_index, audio in decode_cuts([source.cut for source in sources]):
            key = self.get_key(sources[source_index])
            if audio.error:
                results[key] = TranscriptionResult(flaw=audio.error)
                continue
            pcm = audio.pcm
            results[key] = TranscriptionResult(samples=len(pcm), clips=self._split_into_clips(pcm))
            for clip in results[key].clips:
                if self.teachers and clip.samples >= self.min_seconds * SAMPLE_RATE:
                    pending.append(_PendingClip(clip, pcm[clip.start : clip.start + clip.samples]))
            if len(pending) >= 2 * batch_size:
                flush()
        flush()

    @cached_property
    def _loaded_teachers(self) -> list[Teacher]:
        return [load_teacher(teacher, self.language, resolve_device()) for teacher in self.teachers]

    def _transcribe_clips(self, pending: list[_PendingClip], batch_size: int) -> None:
        """Append each teacher's transcript and confidence to the clips, in batches of similar length."""
        by_length = sorted(pending, key=lambda item: len(item.pcm))
        for start in range(0, len(by_length), batch_size):
            batch = by_length[start : start + batch_size]
            for teacher in self._loaded_teachers:
                outputs = run_splitting_on_oom(teacher, [from_pcm(item.pcm) for item in batch])
                for item, output in zip(batch, outputs, strict=True):
                    item.clip.texts.append(output.text)
                    item.clip.confidences.append(round(output.confidence, 4))

    def _split_into_clips(self, pcm: np.ndarray) -> list[TranscribedClip]:
        if not self.teachers:
            return [TranscribedClip(start=0, samples=len(pcm))] if len(pcm) else []
        chunks = (
            from_pcm(pcm[start : start + _CHUNK_SAMPLE_COUNT]) for start in range(0, len(pcm), _CHUNK_SAMPLE_COUNT)
        )
        return [
            TranscribedClip(start=block.start, samples=len(block.samples))
            for block in split_into_blocks(chunks, self.max_seconds)
        ]
