"""Approximate word counts for the scripts that put no space between words."""

from functools import cache

import regex

# Each character is a token, and counts as this fraction of a word.
_WORDS_PER_CHARACTER = {
    r"\p{Han}\p{Yi}": 5 / 8,
    r"\p{Hiragana}\p{Katakana}ー": 3 / 8,
    r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}": 1 / 4,
    r"\p{Tai_Le}\p{New_Tai_Lue}\p{Tai_Tham}\p{Tai_Viet}\p{Javanese}\p{Balinese}": 1 / 4,
}
UNSPACED_CHARACTER = regex.compile(f"[{''.join(_WORDS_PER_CHARACTER)}]")


def count_words(token: str) -> float:
    """Return the fraction of a word that `token` counts as."""
    return _get_character_weight(token) if len(token) == 1 else 1


@cache
def _get_character_weight(character: str) -> float:
    for scripts, weight in _WORDS_PER_CHARACTER.items():
        if regex.match(f"[{scripts}]", character):
            return weight
    return 1
