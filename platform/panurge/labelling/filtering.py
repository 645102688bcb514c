"""Decides whether a transcribed clip is kept, or why it is dropped."""

from dataclasses import dataclass
from enum import StrEnum

import jiwer

from panurge.config.schema.label import Label
from panurge.labelling.sources import Source
from panurge.labelling.transcription import TranscribedClip
from panurge.lm.decontamination import HeldOutIndex
from panurge.results.degeneration import is_looping
from panurge_models.text.languages import parse_language
from panurge_models.text.normalization import get_normalizer, require_language


class Outcome(StrEnum):
    """What happened to a span of audio. The values are written to label.json and dropped.jsonl."""

    KEPT = "kept"
    SILENCE = "silence"
    TOO_SHORT = "too short"
    NO_WORDS = "no words"
    DISAGREEMENT = "the teachers disagree"
    LOW_CONFIDENCE = "the first teacher is not confident"
    LOOPING = "a looping text"
    HELD_OUT_OVERLAP = "overlaps dev or test"
    NOT_RESTORED = "not restored by the LLM"


@dataclass(slots=True)
class LabelledClip:
    source: Source
    clip: TranscribedClip
    text: str
    outcome: Outcome
    cer: float | None = None
    """The character error rate of the first teacher against the second."""
    is_restored: bool = False
    """Whether `text` has the LLM's capitals and punctuation."""


def filter_clip(source: Source, clip: TranscribedClip, settings: Label, held_out: HeldOutIndex) -> LabelledClip:
    """Label `clip` with the second teacher's text, or without teachers the corpus' own, and apply the filters.

    Raises InputError if `settings.language` is None and one of the clip's texts normalises differently in French.
    """
    if settings.teachers and not clip.texts:
        return LabelledClip(source, clip, "", Outcome.TOO_SHORT)
    corpus_transcript = source.utterance.transcript
    texts = clip.texts or [corpus_transcript]
    require_language(settings.language, [*texts, corpus_transcript], "spoken", "the speech", "label.language")
    normalize = get_normalizer(parse_language(settings.language or "")).spoken
    normalized_texts = [normalize(text) for text in texts]
    if not all(normalized_texts):
        return LabelledClip(source, clip, texts[-1], Outcome.NO_WORDS)

    cer = float(jiwer.cer(normalized_texts[1], normalized_texts[0])) if clip.texts else None
    # A single recognition error can hide an overlap, so every text of the clip is checked.
    all_texts = filter(None, {*texts, corpus_transcript})
    if cer is not None and cer > settings.max_cer:
        outcome = Outcome.DISAGREEMENT
    elif clip.texts and clip.confidences[0] < settings.min_confidence:
        outcome = Outcome.LOW_CONFIDENCE
    elif clip.texts and is_looping(normalized_texts[1]):
        outcome = Outcome.LOOPING
    elif any(held_out.find_overlaps([normalize(text)])[0] for text in all_texts):
        outcome = Outcome.HELD_OUT_OVERLAP
    else:
        outcome = Outcome.KEPT
    return LabelledClip(source, clip, texts[-1], outcome, cer)
