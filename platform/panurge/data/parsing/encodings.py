"""Detects the encoding of a text file, with chardet."""

import codecs
import itertools
import re
from typing import NamedTuple

import chardet

from panurge_models.text.languages import FRENCH

_UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
# By code page, the factor on chardet's confidence. On a line or two of French, it may rank Windows-1250 slightly
# above Windows-1252.
_CODE_PAGE_PRIORS = {"cp1252": 1.4, "mac-roman": 1.1}
ACCEPTED_ENCODINGS = (*_UNICODE_ENCODINGS, *_CODE_PAGE_PRIORS)
# The other code pages of Windows. They are candidates so that a file in one is not taken for Windows-1252.
_REJECTED_ENCODINGS = (
    "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258",
    "cp874", "cp932", "cp949", "gb18030", "big5",
)  # fmt: skip
_MAX_SAMPLE_LINE_COUNT = 10_000
# With fewer non-ASCII lines than this, chardet's statistics alone do not separate the code pages.
_MIN_CONCLUSIVE_LINE_COUNT = 20
_LETTERS = "àáâãäåçèéêëìíîïñòóôõöøùúûüœ"
_PUNCTUATION = "«»¿¡°€£§\xa0\u2018\u2019“”„…\u2013—"
_MISDECODED_TEXT = re.compile(
    rf"[^\x00-\x7f{_LETTERS}{_LETTERS.upper()}ß{_PUNCTUATION}]"  # a character that Western European texts rarely have
    rf"|[a-z][{_LETTERS.upper()}¿¡]|[A-Za-z][\u2018“”„][a-z]"  # a capital or a quotation mark inside a word
    r"|\bÇ\b|[úÏ]u"  # « and œu, with Windows-1252 and Mac Roman taken for one another
)
_FRENCH_TEXT = re.compile(rf"[\x00-\x7fàâçéèêëîïôùûüœ{_PUNCTUATION}]*", re.IGNORECASE)


class _Guess(NamedTuple):
    encoding: str
    """Python's name for the codec."""
    confidence: float
    language: str | None


def detect_encoding(data: bytes | bytearray, max_bytes: int) -> str:
    """Return the most probable encoding of the first `max_bytes` of `data`. It may not be in `ACCEPTED_ENCODINGS`."""
    best = _rank_encodings(data, max_bytes)[0]
    if best.encoding in _UNICODE_ENCODINGS:
        return best.encoding
    return _detect_code_page(bytes(data), is_french=best.language == FRENCH)


def _detect_code_page(data: bytes, is_french: bool) -> str:
    # Lines that are ASCII or UTF-8 say nothing about the code page, and would outweigh the few that do.
    informative_lines = (line for line in data.splitlines() if line.decode(errors="ignore").encode() != line)
    lines = list(itertools.islice(informative_lines, _MAX_SAMPLE_LINE_COUNT))
    sample = b"\n".join(lines)
    scores = {guess.encoding: guess.confidence for guess in _rank_encodings(sample, len(sample) + 1)}
    french_encodings = []
    for encoding, prior in _CODE_PAGE_PRIORS.items():
        text = sample.decode(encoding, "replace")
        if not _MISDECODED_TEXT.search(text):
            scores[encoding] = prior * scores.get(encoding, 0)
            if is_french and _FRENCH_TEXT.fullmatch(text):
                french_encodings.append(encoding)
        elif len(lines) < _MIN_CONCLUSIVE_LINE_COUNT and encoding in scores:
            scores[encoding] = -1
    # The other code pages are not used for French.
    encoding = max(french_encodings or scores, key=scores.__getitem__)
    # The code pages share some letters, such as é, so the choice between them may make no difference.
    is_equivalent = data.decode(encoding, "replace") == data.decode("cp1252", "replace")
    return "cp1252" if is_equivalent else encoding


def _rank_encodings(data: bytes | bytearray, max_bytes: int) -> list[_Guess]:
    """Return chardet's guesses, the most probable first."""
    candidates = ACCEPTED_ENCODINGS + _REJECTED_ENCODINGS
    results = chardet.detect_all(data, ignore_threshold=True, max_bytes=max_bytes, include_encodings=candidates)
    return [
        _Guess(codecs.lookup(result["encoding"] or "utf-8").name, result["confidence"], result["language"])
        for result in results
    ]
