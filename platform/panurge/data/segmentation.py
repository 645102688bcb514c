"""`sentence_like` segmentation, which joins a speaker's consecutive segments."""

from collections.abc import Sequence

from panurge.data.types import Utterance

_TARGET_SECONDS = 10
_MAX_SECONDS = 15
_CLOSING_MARKS = "\"'\N{RIGHT SINGLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}»)] "


def join_sentence_like(utterances: Sequence[Utterance]) -> list[Utterance]:
    """Join consecutive `utterances` up to the first sentence end after 10 s, without exceeding 15 s.

    A joined utterance spans from the start of its first segment to the end of its last, pauses included.
    """
    joined: list[Utterance] = []
    for utterance in utterances:
        if joined and (merged := _merge_segments(joined[-1], utterance)):
            joined[-1] = merged
        else:
            joined.append(utterance)
    return joined


def _merge_segments(first: Utterance, second: Utterance) -> Utterance | None:
    """Return one utterance that covers `first` and `second`, or None if they must stay separate."""
    if first.offset_seconds is None or first.duration_seconds is None:
        return None
    if second.offset_seconds is None or second.duration_seconds is None:
        return None
    is_same_recording = (first.audio, first.part, first.channel) == (second.audio, second.part, second.channel)
    if not is_same_recording or first.speaker != second.speaker or second.offset_seconds <= first.offset_seconds:
        return None
    span_seconds = max(first.duration_seconds, second.offset_seconds + second.duration_seconds - first.offset_seconds)
    ends_sentence = (first.transcript or first.translation).rstrip(_CLOSING_MARKS).endswith((".", "!", "?", "…"))
    if span_seconds > _MAX_SECONDS or (ends_sentence and first.duration_seconds >= _TARGET_SECONDS):
        return None
    return first._replace(
        duration_seconds=round(span_seconds, 6),
        transcript=f"{first.transcript} {second.transcript}".strip(),
        translation=f"{first.translation} {second.translation}".strip(),
    )
