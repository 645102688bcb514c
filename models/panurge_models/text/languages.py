"""Language codes: ISO 639, with optional subtags as in zh-CN."""

import re
from functools import lru_cache

CODE_PATTERN = r"^[a-z]{2,3}([-_][A-Za-z0-9]{2,8})*$"
FRENCH = "fr"
UNDETERMINED = "und"
_PLACEHOLDERS = (UNDETERMINED, "src", "tgt", "trg")
# The three-letter codes and the names that corpora use for languages that have a two-letter code.
_SYNONYMS = {
    "bo": "bod tib",
    "de": "deu ger german",
    "dz": "dzo",
    "en": "eng english",
    "es": "spa spanish",
    "fr": "fra fre french",
    "it": "ita italian",
    "ja": "jpn japanese",
    "km": "khm",
    "lo": "lao",
    "my": "mya bur",
    "nl": "nld dut dutch",
    "pl": "pol polish",
    "pt": "por portuguese",
    "th": "tha thai",
    "zh": "zho chi cmn chinese",
}
_CANONICAL_CODES = {synonym: code for code, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}


@lru_cache(256)
def parse_language(tag: str) -> str | None:
    """Return the code of the language in `tag` without its subtags, or None if `tag` names no language."""
    code = re.split("[-_]", tag.strip().lower())[0]
    code = _CANONICAL_CODES.get(code, code)
    return code if re.fullmatch(CODE_PATTERN, code) and code not in _PLACEHOLDERS else None
