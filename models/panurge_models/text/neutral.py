"""Normalizes text in any language but French. It spells nothing out, and keeps digits, tones and modifier letters."""

import unicodedata

import regex

from panurge_models.text.typography import EQUIVALENT_SIGNS

# Part of every metric signature. Any change to this module's output needs a new version.
VERSION = "neutral-1"

# Spacing modifier letters and tone letters, some of which Unicode classes as symbols.
_MODIFIERS = r"\u02b0-\u02ff\ua700-\ua721\ua789\ua78a"
# NFKC would turn aspiration into an h, and a raised tone number or a fraction into plain digits.
_FOLDABLE_RUN = regex.compile(rf"[^{_MODIFIERS}\p{{dt=Super}}\p{{dt=Sub}}\p{{dt=Fraction}}]+")
_LETTER = rf"\p{{L}}{_MODIFIERS}"
_WORD = rf"[{_LETTER}\p{{N}}][{_LETTER}\p{{M}}\p{{N}}]*(?:'[{_LETTER}][{_LETTER}\p{{M}}\p{{N}}]*)*"
_WORDS = regex.compile(_WORD)
_WORDS_AND_PUNCTUATION = regex.compile(rf"{_WORD}|\.\.\.|[.,;:!?]")


def normalize_written(text: str) -> str:
    """Return `text` with its case and punctuation, one kind of apostrophe and single spaces."""
    text = _FOLDABLE_RUN.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text.translate(EQUIVALENT_SIGNS))
    return " ".join(text.split())


def normalize_spoken(text: str) -> str:
    """Return the words of `text` in lower case. A hyphen separates words, and an inner apostrophe does not."""
    return " ".join(_WORDS.findall(normalize_written(text).lower()))


def normalize_cased(text: str) -> str:
    """Return the words of `text` with their case, and each of . , ; : ! ? ... as a word."""
    return " ".join(_WORDS_AND_PUNCTUATION.findall(normalize_written(text)))
