"""Where a subtitle line may break in text without spaces, and how wide a line is."""

import regex

_GRAPHEME = regex.compile(r"\X")
_WIDE = regex.compile(r"[\p{East_Asian_Width=W}\p{East_Asian_Width=F}]")
# The classes are those of Unicode's line breaking algorithm (UAX #14). ID: Chinese and Japanese. SA: Thai, Lao, Khmer
# and Burmese, whose word boundaries only a dictionary gives. AK: Javanese and Balinese.
_UNSPACED = r"[\p{lb=ID}\p{lb=CJ}\p{lb=SA}\p{lb=AK}]"
_BREAK = regex.compile(
    rf"""
    (?: (?<={_UNSPACED}) | (?={_UNSPACED})
      | (?<=[\p{{lb=CL}}\p{{lb=EX}}\p{{lb=NS}}&&\P{{ASCII}}])
      | (?<=[\N{{TIBETAN MARK INTERSYLLABIC TSHEG}}\N{{ETHIOPIC WORDSPACE}}\N{{ZERO WIDTH SPACE}}]) )
    # Not after an opening mark, a currency sign, or a vowel that is written before its consonant.
    (?<![\p{{lb=OP}}\p{{Pi}}\p{{lb=PR}}\p{{Logical_Order_Exception}}\s])
    # Not before other punctuation, a combining mark, a small kana, or a vowel that is written after its consonant.
    (?![\p{{P}}--[\p{{lb=OP}}\p{{Pi}}]]
     | [\p{{M}}\p{{lb=NS}}\p{{lb=CJ}}\p{{lb=PO}}\u0e30\u0e32\u0e46\u0eb0\u0eb2\u0ec6\s])
    """,
    regex.VERBOSE | regex.VERSION1,
)


def measure_width(text: str) -> int:
    """Return the number of characters, counting each full-width character twice."""
    return len(text) + len(_WIDE.findall(text))


def split_at_line_breaks(word: str, max_width: int) -> list[str]:
    """Split `word` between grapheme clusters wherever its script allows, and wherever a part exceeds `max_width`."""
    parts: list[str] = []
    for grapheme in _GRAPHEME.finditer(word):
        if parts and not _BREAK.match(word, grapheme.start()) and measure_width(parts[-1] + grapheme[0]) <= max_width:
            parts[-1] += grapheme[0]
        else:
            parts.append(grapheme[0])
    return parts
