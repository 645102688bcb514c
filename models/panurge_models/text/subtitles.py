"""Formats timed words as SRT or WebVTT subtitles."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import regex

from panurge_models.text.line_breaks import measure_width, split_at_line_breaks
from panurge_models.words import ABBREVIATION_PATTERN, Word

_MAX_LINE_WIDTH = 42
_MAX_CUE_SECONDS = 7.0
# A longer pause between two words ends a cue.
_MAX_PAUSE_SECONDS = 0.8
# A cue is extended to this duration and to its reading time, unless the next cue starts earlier.
_MIN_CUE_SECONDS = 1.0
_READING_CHARACTERS_PER_SECOND = 17

_SENTENCE_END = regex.compile(r'[\p{Sentence_Terminal}…][\p{Pe}\p{Pf}" ]*$')
_PUNCTUATION_END = regex.compile(r"\p{P}$")

# Players parse <...>, {...} and backslashes as markup. Where a format has no escape, a similar character is used.
_MARKUP_REPLACEMENTS = {"{": "(", "}": ")", "\\": "\N{REVERSE SOLIDUS OPERATOR}"}
_ESCAPE_TABLES = {
    "srt": str.maketrans(_MARKUP_REPLACEMENTS | {"<": "\u2039", ">": "\u203a"}),
    "vtt": str.maketrans(_MARKUP_REPLACEMENTS | {"<": "&lt;", ">": "&gt;", "&": "&amp;"}),
}


class _Span(NamedTuple):
    """Text that no line break divides: a word or, in a script without spaces, a part of one."""

    text: str
    start: float
    end: float
    separator: str
    """The text that precedes the span within a line: a space, or nothing."""


def to_srt(words: Sequence[Word]) -> str:
    """Format `words` as SRT subtitles.

    A cue has at most two lines of 42 characters (21 full-width), lasts at most 7 s, and ends at a pause or at the end
    of a sentence.
    """
    return _format_subtitles(words, "srt")


def to_vtt(words: Sequence[Word]) -> str:
    """Format `words` as WebVTT subtitles, with the same cues as `to_srt`."""
    return _format_subtitles(words, "vtt")


def _format_subtitles(words: Sequence[Word], subtitle_format: Literal["srt", "vtt"]) -> str:
    import pysubs2

    spans = [span for word in words for span in _split_word(word)]
    cues = list(_split_cues(spans))
    file = pysubs2.SSAFile()
    for cue, next_cue in itertools.zip_longest(cues, cues[1:]):
        start_ms = round(cue[0].start * 1000)
        end_ms = round(_compute_end_seconds(cue, next_cue) * 1000)
        lines = [" ".join(line.split()).translate(_ESCAPE_TABLES[subtitle_format]) for line in _wrap_lines(cue)]
        file.append(pysubs2.SSAEvent(start=start_ms, end=end_ms, text=r"\N".join(lines)))
    return file.to_string(subtitle_format)


def _compute_end_seconds(cue: Sequence[_Span], next_cue: Sequence[_Span] | None) -> float:
    start = cue[0].start
    reading_seconds = measure_width(_join_spans(cue)) / _READING_CHARACTERS_PER_SECOND
    end = max(cue[-1].end, start + max(_MIN_CUE_SECONDS, reading_seconds))
    end = min(end, start + _MAX_CUE_SECONDS)
    return min(end, next_cue[0].start) if next_cue else end


def _split_word(word: Word) -> Iterator[_Span]:
    """Split `word` at its line break opportunities. Each part's duration is proportional to its length."""
    text = word["word"]
    seconds_per_character = (word["end"] - word["start"]) / max(1, len(text))
    offset = 0
    for part in split_at_line_breaks(text, _MAX_LINE_WIDTH):
        start = word["start"] + offset * seconds_per_character
        separator = "" if offset else " "
        offset += len(part)
        end = word["end"] - (len(text) - offset) * seconds_per_character
        yield _Span(part, start, end, separator)


def _join_spans(spans: Sequence[_Span]) -> str:
    return spans[0].text + "".join(span.separator + span.text for span in spans[1:])


def _split_cues(spans: Sequence[_Span]) -> Iterator[Sequence[_Span]]:
    """Split `spans` at pauses and sentence ends, and then wherever a cue exceeds the limits."""
    first_index = 0
    for next_index, (span, next_span) in enumerate(itertools.pairwise(spans), 1):
        is_pause = next_span.start - span.end > _MAX_PAUSE_SECONDS
        has_min_duration = next_span.start - spans[first_index].start >= _MIN_CUE_SECONDS
        if is_pause or (has_min_duration and _is_sentence_end(span, next_span)):
            yield from _bisect_cue(spans[first_index:next_index])
            first_index = next_index
    if spans:
        yield from _bisect_cue(spans[first_index:])


def _is_sentence_end(span: _Span, next_span: _Span) -> bool:
    is_abbreviation = re.fullmatch(ABBREVIATION_PATTERN, span.text.rstrip('»") '))
    return bool(_SENTENCE_END.search(span.text)) and not is_abbreviation and not next_span.text[:1].islower()


def _bisect_cue(cue: Sequence[_Span]) -> Iterator[Sequence[_Span]]:
    """Split `cue` in its middle third until every part fits: after punctuation if possible, or else at a space."""
    if len(cue) == 1 or _is_within_limits(cue):
        yield cue
        return

    def rank_split(index: int) -> tuple[bool, bool, int]:
        distance_from_middle = abs(2 * index - len(cue))
        return not _is_after_punctuation(cue, index), not cue[index].separator, distance_from_middle

    middle_third = range(max(1, len(cue) // 3), len(cue) * 2 // 3 + 1)
    split_index = min(middle_third, key=rank_split)
    yield from _bisect_cue(cue[:split_index])
    yield from _bisect_cue(cue[split_index:])


def _is_after_punctuation(cue: Sequence[_Span], index: int) -> bool:
    return bool(_PUNCTUATION_END.search(cue[index - 1].text))


def _is_within_limits(cue: Sequence[_Span]) -> bool:
    if cue[-1].end - cue[0].start > _MAX_CUE_SECONDS:
        return False
    # Wrapping takes quadratic time, so a cue that is too long for any two lines is rejected first.
    if measure_width(_join_spans(cue)) > 2 * _MAX_LINE_WIDTH + 1:
        return False
    return max(map(measure_width, _wrap_lines(cue))) <= _MAX_LINE_WIDTH


def _wrap_lines(cue: Sequence[_Span]) -> list[str]:
    """Return one line, or else the two most even ones. A break at a space or after punctuation wins if it fits."""
    if len(cue) == 1 or measure_width(_join_spans(cue)) <= _MAX_LINE_WIDTH:
        return [_join_spans(cue)]

    def split_lines(index: int) -> list[str]:
        return [_join_spans(cue[:index]), _join_spans(cue[index:])]

    def rank_split(index: int) -> tuple[bool, bool, int]:
        width = max(map(measure_width, split_lines(index)))
        is_word_boundary = bool(cue[index].separator) or _is_after_punctuation(cue, index)
        return width > _MAX_LINE_WIDTH, not is_word_boundary, width

    return split_lines(min(range(1, len(cue)), key=rank_split))
