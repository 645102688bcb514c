"""The symbols of Sténo's output units: their file format, and the text that each stands for."""

import json
from collections.abc import Sequence

UNITS_FILE = "units.json"
# The pretrained rows of the output layer. Only training reads this file.
INITIAL_ROWS_FILE = "first_rows.safetensors"
SPECIAL_SYMBOLS = ("<blank>", "<unk>")
BLANK = 0
UNKNOWN = 1
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def serialize_units(symbols: Sequence[str], **extra_fields: object) -> bytes:
    """Return the contents of units.json: the blank, the unknown unit, and then `symbols`."""
    return json.dumps({"symbols": [*SPECIAL_SYMBOLS, *symbols], **extra_fields}, ensure_ascii=False).encode()


def is_byte_symbol(symbol: str) -> bool:
    """Return whether `symbol` is a byte-fallback piece, such as `<0xC3>`."""
    return len(symbol) == 6 and symbol.startswith("<0x") and symbol.endswith(">")


def convert_symbol_to_text(symbol: str) -> str:
    """Return the text that `symbol` adds to a transcript, with a leading space if it starts a word.

    A byte of a multi-byte character becomes a surrogate escape, which is decoded once its word is complete.
    """
    if is_byte_symbol(symbol):
        symbol = bytes([int(symbol[3:5], 16)]).decode("utf-8", "surrogateescape")
    text = symbol.replace(SPACE, " ")
    prefix = " " if text[:1].isspace() else ""
    return prefix + "".join(character for character in text if character > " " and not character.isspace())


def decode_byte_escapes(word: str) -> str:
    """Decode the surrogate escapes in `word` as UTF-8, and drop the bytes that form no character."""
    return word if word.isascii() else word.encode("utf-8", "surrogateescape").decode("utf-8", "ignore")
