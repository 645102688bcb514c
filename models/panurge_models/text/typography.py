"""Tables that replace typographic characters with plain ones, for normalization and for vocabularies."""

from collections.abc import Callable

_QUOTES_AND_HYPHENS = (
    dict.fromkeys("\u2018\u2019", "'") | dict.fromkeys("\u201c\u201d", '"') | dict.fromkeys("\u2010\u2011", "-")
)
_OE_LIGATURES = {"œ": "oe", "Œ": "Oe"}
_INVISIBLE_CHARACTERS = "\u00ad\u200b\u2060\ufeff\u2581"

# These three tables are part of the versioned normalizations: a change needs a new VERSION in french.py or neutral.py.
EQUIVALENT_SIGNS = str.maketrans(
    _QUOTES_AND_HYPHENS | dict.fromkeys("\u2032`\u00b4", "'") | dict.fromkeys(_INVISIBLE_CHARACTERS, "")
)
FRENCH_EQUIVALENT_SIGNS = EQUIVALENT_SIGNS | str.maketrans({"\u02bc": "'", "º": "°"})
FRENCH_LIGATURES = str.maketrans(_OE_LIGATURES | {"æ": "ae", "Æ": "Ae"})

_VOCABULARY_FALLBACKS = (
    _QUOTES_AND_HYPHENS
    | _OE_LIGATURES
    | dict.fromkeys("\u201a\u02bc\u2039\u203a", "'")
    | dict.fromkeys("„«»", '"')
    | dict.fromkeys("\u2013—\u2212", "-")
    | dict.fromkeys("\u00a0\u202f", " ")
    | {"…": "..."}
)


def build_fallback_table(is_missing: Callable[[str], bool]) -> dict[int, str]:
    """Return a `str.translate` table that replaces each typographic character for which `lacks` is true.

    NLLB's vocabulary, for example, was learned from text without them.
    """
    return {ord(character): fallback for character, fallback in _VOCABULARY_FALLBACKS.items() if is_missing(character)}
