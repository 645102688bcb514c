"""Decoded words with their timestamps. text/subtitles.py formats them as subtitles."""

from collections.abc import Iterable
from typing import TypedDict

# Initials and French abbreviations, whose period does not end a sentence.
ABBREVIATION_PATTERN = r"\b(?:[A-ZÀ-Ý]|MM|Mmes?|Mlles?|Mgr|Dr|Pr|Ste?|av|apr|cf|p)\."
_OPENING_PUNCTUATION = set("«([“¿¡—\N{EN DASH}-")


class Word(TypedDict):
    """A decoded word. `start` and `end` are in seconds."""

    word: str
    start: float
    end: float
    conf: float
    """The confidence, from 0 to 1: the geometric mean of the probabilities of the word's units."""


def join_words(words: Iterable[Word]) -> str:
    return " ".join(word["word"] for word in words)


def attach_punctuation(words: Iterable[Word]) -> list[Word]:
    """Merge each token of punctuation into the adjacent word, whose timestamps and confidence are kept.

    French puts spaces around some punctuation, which must not start or end a subtitle line alone.
    """
    merged: list[Word] = []
    for word in words:
        if merged and _is_opening_punctuation(merged[-1]["word"]):
            merged[-1] = word | {"word": join_words([merged[-1], word])}
        elif merged and _is_closing_punctuation(word["word"]):
            merged[-1] = merged[-1] | {"word": join_words([merged[-1], word])}
        else:
            merged.append(word)
    return merged


def _is_opening_punctuation(token: str) -> bool:
    return _OPENING_PUNCTUATION.issuperset(token)


def _is_closing_punctuation(token: str) -> bool:
    return not any(map(str.isalnum, token)) and not _is_opening_punctuation(token)
