"""Finds texts that are plainly not a transcript or a translation."""

import re

from panurge.data.types import Corpus, Problem, Utterance, get_problem_split
from panurge.storage.filesystem import MEDIA_EXTENSIONS

# Published corpora have a few such rows, and their official test sets must be scored whole.
_TOLERATED_FRACTION = 0.01
_FILE_SUFFIXES = "|".join(suffix[1:] for suffix in (*MEDIA_EXTENSIONS, ".txt", ".lab", ".eaf", ".textgrid", ".srt"))
_TIMESTAMP = r"\d\d:\d\d(?::\d\d)?[.,]\d{2,3}"
# These match at the start of a text.
_PREFIX_PATTERNS = {
    "is a spreadsheet's error value or a missing-value marker": (
        r"(?:#(?:N/A|NULL?!|DIV/0!|REF!|NAME\?|NOM\?|VALUE!|VALEUR!|NUM!|NOMBRE!|#+)|Err ?:5\d\d|NaN|<NA>)$"
    ),
    "is a file name or a URL": rf"(?i:\S+\.(?:{_FILE_SUFFIXES})|https?://\S+)$",
    "is JSON, RTF, XML or another file format": (
        r"""(?:\[ ?)?\{ ?["'][^"']*["'] ?:|\[ ?(["']).*\1 ?\]$|\{\\rtf|<\?xml|(?i:<!doctype|<html)|WEBVTT"""
        r"""|File type = "ooTextFile|version https://git-lfs"""
    ),
    "has timestamps": (
        rf"(?:\d+ |\[)?(?:\d+:)?{_TIMESTAMP}(?:\]| ?--?> ?| (?:\d+:)?{_TIMESTAMP})"
        r"|\d+(?:[.,]\d{4,}|\.\d+) \d+(?:[.,]\d{4,}|\.\d+) \S.* \d+[.,]\d+ \d+[.,]\d+ "  # Audacity's labels
        r"|\d+[.,]\d{6} \d+[.,]\d{6} "
    ),
}
_HIGH_HALVES = "".join(bytes(range(128, 256)).decode(codec, "ignore") for codec in ("cp1252", "mac_roman"))
_CONTINUATIONS = bytes(range(0x80, 0xC0)).decode("cp1252", "ignore")
_MOJIBAKE = "was decoded with the wrong encoding, or its file mixes encodings"
# These match anywhere in a text.
_INFIX_PATTERNS = {
    "has control or replacement characters": r"[\x00-\x08\x0e-\x1f\ufffd]",
    "has a subtitle's timing line": r"\d --> |--> \d",
    "has Moses escapes, so it is tokenised": r"&apos; | &apos;",
    # UTF-8 decoded as Windows-1252 or Mac Roman; or another script, as six varied non-ASCII characters in a row.
    _MOJIBAKE: (
        rf"Ã[{_CONTINUATIONS}]|â€|Å“|√[©®†ß™¢¥âÄπÆ]|\u201aÄ"
        rf"|(?=[{_HIGH_HALVES}]{{6}})(?P<first>.)(?!(?P=first))(?P<second>.)(?!(?P=first)|(?P=second))"
    ),
}
_CHECKS = [(reason, re.compile(pattern).match) for reason, pattern in _PREFIX_PATTERNS.items()]
_CHECKS += [(reason, re.compile(pattern).search) for reason, pattern in _INFIX_PATTERNS.items()]
# One cheap test that clean texts fail, before the patterns above run.
# It starts with one character class, which `re` scans for several times faster than an alternation.
_SUSPECT_CHARACTERS = r"\x00-\x1f\ufffd&>Ã€Å√\u201a"
_find_suspect_character = re.compile(
    rf"[{_SUSPECT_CHARACTERS}{_HIGH_HALVES}](?:(?<=[{_SUSPECT_CHARACTERS}])|[{_HIGH_HALVES}]{{5}})"
).search
_match_suspect_start = re.compile(r"[#<\[{\d]|\S*$|Err |WEBVTT|File type|version h").match


def find_text_defect(utterance: Utterance) -> str | None:
    """Return the message for the first defect in the texts of `utterance`, if there is one."""
    for field, text in (("transcript", utterance.transcript), ("translation", utterance.translation)):
        if text and (_match_suspect_start(text) or _find_suspect_character(text)):
            for reason, check in _CHECKS:
                if check(text):
                    return f"its {field} {reason}: {text[:60]!r}."
    return None


def reject_defective_texts(corpus: Corpus, should_tolerate_few: bool) -> None:
    """Turn rows with defective texts into problems. With `should_tolerate_few`, a split keeps up to 1% of them."""
    for split, utterances in corpus.splits.items():
        defects = {index: defect for index, row in enumerate(utterances) if (defect := find_text_defect(row))}
        tolerated_count = _TOLERATED_FRACTION * len(utterances) if should_tolerate_few else 0
        if len(defects) > tolerated_count:
            problem_split = get_problem_split(split)
            corpus.problems += [
                Problem(utterances[index].location, text, problem_split) for index, text in defects.items()
            ]
            corpus.splits[split] = [row for index, row in enumerate(utterances) if index not in defects]
