"""Normalizes French text to its spoken form, for training targets, language models and error rates."""

import unicodedata
from functools import lru_cache

import regex
from num2words import num2words

from panurge_models.text.typography import FRENCH_EQUIVALENT_SIGNS, FRENCH_LIGATURES

# Part of every metric signature. Any change to this module's output needs a new version.
VERSION = "fr-1"

_FRACTIONS = {"1/2": "un demi", "1/3": "un tiers", "2/3": "deux tiers", "1/4": "un quart", "3/4": "trois quarts"}
_UNITS = {"%": "pour cent", "€": "euro", "$": "dollar", "£": "livre", "°": "degré", "h": "heure"}
# A longer number is spelled digit by digit.
_MAX_NUMBER_DIGITS = 12
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10}

_FRACTION = regex.compile(rf"(?<![\d/])(?:{'|'.join(_FRACTIONS)})(?![\d/])")
# With spaces or periods between groups of three digits, or without.
_INTEGER = r"(?:[1-9]\d{0,2}(?:(?:[ ]\d{3})+|(?:\.\d{3})+)(?!\d)|\d+)"
# An integer, followed by an ordinal ending, by a time of day, or by optional decimals and an optional unit.
_NUMBER = regex.compile(
    rf"""(?P<minus>(?<![^\s(])[-\u2212])?(?P<unit>[€$£])?(?P<integer>{_INTEGER})
    (?: (?: (?P<ordinal>i?ers?|i?[èe]?res?|ndes?|nds?|i?[èe]mes?|[eè]s?|(?<=\b2)de?)
          | \ (?P<ordinal>(?<=\b1\ )(?:er|re|ère)|i?ème|e(?=\ siècle)) )\b
      | \ ?h(?:\ ?(?P<minutes>[0-5]\d)|(?P<minutes>\d))(?:\ ?mi?n)?\b
      | (?:(?P<separator>(?<![.,]{_INTEGER})[.,])(?P<decimals>\d+)(?![.,]?\d))?
        (?:\ ?(?P<unit>[%€$£°]|h\b)(?P<celsius>(?<=°)C\b)?)?
    )""",
    regex.VERBOSE,
)
# Does not match the words "Le", "Ce" and "Vie". "Ve", "Xe" and "Ire" match only before nouns such as "siècle".
_ROMAN_ORDINAL = regex.compile(
    r"""\b(?: (?P<roman>X{0,3}(?:IX|IV|V?I{0,3}))(?<=[IVX]{2})(?P<ending>e|[èe]me) | (?P<roman>I)(?P<ending>er|ère)
            | (?P<roman>[IVX])(?P<ending>r?e|ème)(?=\ (?:siècle|[Rr]épublique|arrondissement|dynastie)) )\b""",
    regex.VERBOSE,
)
# Matches after a name, as in "Louis XIV". A single letter does not match, since it may be an initial.
_ROMAN_CARDINAL = regex.compile(r"(?<=\p{Ll} )(?P<roman>X{0,3}(?:IX|IV|V?I{0,3}))(?<=[IVX]{2})\b")
_SUPERSCRIPT_OR_FRACTION = regex.compile(r"(?<=\d)[¹²³¼-¾\u2150-\u215e]")
_NUMERO = regex.compile(r"\b([nN])° ?(?=\d)")
_SPACED_ELISION = regex.compile(r"\b((?:[cdjlmnst]|\w*qu)') (?=\p{L})", regex.IGNORECASE)
_WORD = r"[\p{L}\p{N}][\p{L}\p{M}\p{N}]*(?:'\p{L}[\p{L}\p{M}]*)*"
_WORDS = regex.compile(_WORD)
_WORDS_AND_PUNCTUATION = regex.compile(rf"{_WORD}|\.\.\.|[.,;:!?]")
_NEEDS_SPELLING = regex.compile(r"[\d&]|\b[IVX][IVXerè]")


def normalize_written(text: str) -> str:
    """Return `text` with its case and punctuation, one kind of apostrophe, and numbers spelled out."""
    text = text.replace("m²", "m carrés").replace("m³", "m cubes")
    # NFKC would otherwise turn a fraction, an exponent or a footnote mark into a digit of the preceding number.
    text = _SUPERSCRIPT_OR_FRACTION.sub(r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text.translate(FRENCH_EQUIVALENT_SIGNS))
    text = " ".join(text.replace("\N{FRACTION SLASH}", "/").split())
    if _NEEDS_SPELLING.search(text):
        text = _spell_numbers_and_symbols(text)
    return _SPACED_ELISION.sub(r"\1", text) if "' " in text else text


def normalize_spoken(text: str) -> str:
    """Return the words of `text` in lower case, with numbers spelled out. Hyphens separate words; apostrophes don't."""
    return " ".join(_WORDS.findall(normalize_written(text).translate(FRENCH_LIGATURES).lower()))


def normalize_cased(text: str) -> str:
    """Return the words of `normalize_spoken` with their case, and each of . , ; : ! ? ... as a word."""
    return " ".join(_WORDS_AND_PUNCTUATION.findall(normalize_written(text).translate(FRENCH_LIGATURES)))


def _spell_numbers_and_symbols(text: str) -> str:
    text = text.replace("&", " et ")
    text = _NUMERO.sub(r"\1uméro ", text)
    text = _FRACTION.sub(lambda match: _FRACTIONS[match[0]], text)
    text = _ROMAN_ORDINAL.sub(lambda match: _spell_ordinal(_convert_roman(match["roman"]), match["ending"]), text)
    text = _ROMAN_CARDINAL.sub(lambda match: _spell_digits(_convert_roman(match["roman"])), text)
    return " ".join(_NUMBER.sub(_spell_number, text).split())


@lru_cache(1 << 16)
def _spell_digits(digits: str) -> str:
    """Spell `digits` as a cardinal number, with one "zéro" for each leading zero."""
    if len(digits) > _MAX_NUMBER_DIGITS:
        return " ".join(map(_spell_digits, digits))
    leading_zero_count = min(len(digits) - len(digits.lstrip("0")), len(digits) - 1)
    return "zéro " * leading_zero_count + num2words(int(digits), lang="fr")


def _spell_ordinal(digits: str, ending: str) -> str:
    """Spell `digits` as an ordinal, with the gender and number of its written `ending`, such as "ère" or "nds"."""
    cardinal = _spell_digits(digits)
    plural_suffix = "s" if ending.endswith("s") else ""
    if cardinal == "un":
        return ("première" if "re" in ending else "premier") + plural_suffix
    if "d" in ending:
        return "secon" + ending.removeprefix("n")
    # The ordinals of num2words are not used, because it gives "quatre-vingtsième".
    stem = regex.sub(r"^un (?=mill)|(?<=vingt|cent|illion|illiard)s$|e$", "", cardinal)
    stem = regex.sub("cinq$", "cinqu", stem)
    stem = regex.sub("neuf$", "neuv", stem)
    return f"{stem}ième{plural_suffix}"


def _convert_roman(numeral: str) -> str:
    """Convert a Roman `numeral` to decimal digits."""
    values = [_ROMAN_VALUES[letter] for letter in numeral]
    pairs = zip(values, [*values[1:], 0], strict=True)
    return str(sum(-value if value < next_value else value for value, next_value in pairs))


def _spell_number(match: regex.Match[str]) -> str:
    """Spell a match of `_NUMBER`, with a space on each side where it touches a word."""
    digits = regex.sub(r"\D", "", match["integer"])
    unit = "h" if match["minutes"] else match["unit"]
    if unit == "h":
        digits = digits.lstrip("0") or "0"
    words = _spell_ordinal(digits, match["ordinal"]) if match["ordinal"] else _spell_digits(digits)
    if match["decimals"]:
        separator = "virgule" if match["separator"] == "," else "point"
        words += f" {separator} {_spell_digits(match['decimals'])}"
    if unit:
        words = _append_unit(words, unit, is_plural=digits.lstrip("0") not in ("", "1"))
    if match["celsius"]:
        words += " Celsius"
    if match["minutes"] and int(match["minutes"]):
        words += f" {_spell_digits(match['minutes'].lstrip('0'))}"
    if match["minus"]:
        words = f"moins {words}"

    previous_character = match.string[match.start() - 1 : match.start()]
    next_character = match.string[match.end() : match.end() + 1]
    if previous_character.isalnum():
        words = f" {words}"
    if next_character.isalpha():
        words += " "
    return words


def _append_unit(number_words: str, unit: str, is_plural: bool) -> str:
    """Append the name of the symbol `unit` to a spelled number, with French agreement."""
    name = _UNITS[unit]
    if unit == "%":
        return f"{number_words} {name}"
    if unit in ("h", "£"):  # "heure" and "livre" are feminine
        number_words = regex.sub(r"\bun$", "une", number_words)
    if is_plural:
        name += "s"
    if regex.search("illi(on|ard)s?$", number_words):
        name = f"d'{name}" if unit == "€" else f"de {name}"
    return f"{number_words} {name}"
