"""Parses ELAN, Praat TextGrid and subtitle files into tiers of timed texts."""

import re
from collections import defaultdict
from typing import NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree

from panurge.data.accounting import mark_read
from panurge.data.parsing.text import clean_text, read_lines
from panurge.storage.filesystem import get_stem, open_uri
from panurge_models.errors import InputError

_MAX_ELAN_BYTES = 200 * 10**6
_INTERVAL_COUNT = re.compile(r"^\s*intervals: size = (\d+)", re.MULTILINE)


class Interval(NamedTuple):
    start_seconds: float | None
    end_seconds: float | None
    """None where an ELAN time slot is unaligned."""
    text: str


class Tier(NamedTuple):
    uri: str
    name: str
    speaker: str
    intervals: list[Interval]
    """The intervals that have text."""


class Annotation(NamedTuple):
    tiers: list[Tier]
    media_origins: dict[str, float] = {}
    """By file name, the time in each linked recording at which the annotation's time 0 falls, in seconds."""


def parse_elan(uri: str) -> Annotation:
    mark_read(uri)
    with open_uri(uri) as file:
        content = file.read(_MAX_ELAN_BYTES)
    try:
        return _convert_elan(uri, ElementTree.fromstring(content))
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{uri} is not a valid ELAN file: {type(error).__name__}: {error}") from error


def _convert_elan(uri: str, root: ElementTree.Element) -> Annotation:
    slots = {
        slot.attrib["TIME_SLOT_ID"]: int(value) / 1000 if (value := slot.get("TIME_VALUE")) else None
        for slot in root.iter("TIME_SLOT")
    }
    elements = {element.attrib["ANNOTATION_ID"]: element for element in root.iterfind("TIER/ANNOTATION/*")}

    def find_aligned_ancestor(element: ElementTree.Element) -> ElementTree.Element:
        for _ in elements:
            if element.tag != "REF_ANNOTATION":
                return element
            element = elements[element.attrib["ANNOTATION_REF"]]
        raise ValueError("its ANNOTATION_REF attributes form a cycle")

    tiers = []
    for tier in root.iter("TIER"):
        # A symbolic subdivision has several annotations for one aligned ancestor.
        texts = defaultdict(list)
        for element in tier.iterfind("ANNOTATION/*"):
            texts[find_aligned_ancestor(element)].append(element.findtext("ANNOTATION_VALUE") or "")
        intervals = [
            Interval(slots[aligned.attrib["TIME_SLOT_REF1"]], slots[aligned.attrib["TIME_SLOT_REF2"]], text)
            for aligned, parts in texts.items()
            if (text := clean_text(" ".join(parts)))
        ]
        name = tier.attrib["TIER_ID"]
        tiers.append(Tier(uri, name, tier.get("PARTICIPANT") or name.partition("@")[2], intervals))
    origins = {}
    for media in root.iter("MEDIA_DESCRIPTOR"):
        file_name = unquote(media.get("MEDIA_URL", "")).replace("\\", "/").rpartition("/")[2]
        origins[file_name] = int(media.get("TIME_ORIGIN", 0)) / 1000
    return Annotation(tiers, origins)


def parse_textgrid(uri: str) -> Annotation:
    from praatio.utilities.errors import PraatioException
    from praatio.utilities.textgrid_io import parseTextgridStr

    content = "\n".join([*read_lines(uri), ""])
    try:
        parsed = parseTextgridStr(content, includeEmptyIntervals=True)["tiers"]
        interval_tiers = [tier for tier in parsed if tier["class"] == "IntervalTier"]
        # praatio ignores the declared sizes, so it accepts a truncated file.
        declared_count = sum(map(int, _INTERVAL_COUNT.findall(content)))
        if (actual_count := sum(len(tier["entries"]) for tier in interval_tiers)) < declared_count:
            raise ValueError(f"it declares {declared_count} intervals, and has {actual_count}.")
        tiers = []
        for tier in interval_tiers:
            intervals = [Interval(float(start), float(end), clean_text(text)) for start, end, text in tier["entries"]]
            speaker = tier["name"].partition("@")[2]
            tiers.append(Tier(uri, tier["name"], speaker, [interval for interval in intervals if interval.text]))
    except (PraatioException, LookupError, ValueError, AttributeError) as error:
        raise InputError(f"{uri} is not a valid TextGrid in Praat's text format: {error}") from error
    return Annotation(tiers)


def parse_subtitles(uri: str) -> Annotation:
    """Return one tier, named by the language suffix of `talk.fr.srt`, or else `transcript`."""
    import pysubs2

    try:
        events = pysubs2.SSAFile.from_string("\n".join(read_lines(uri)), format_=uri[-3:].lower())
    except (pysubs2.Pysubs2Error, ValueError) as error:
        raise InputError(f"{uri} is not a valid subtitle file: {error}") from error
    intervals = [
        Interval(event.start / 1000, event.end / 1000, text)
        for event in events
        if (text := clean_text(event.plaintext))
    ]
    return Annotation([Tier(uri, get_stem(uri).partition(".")[2].rpartition(".")[2] or "transcript", "", intervals)])
