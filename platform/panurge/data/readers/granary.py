"""NVIDIA's Granary: for each language and source, fr_asr.jsonl and fr_ast-en.jsonl, which may list the same audio."""

import re
from collections.abc import Mapping

from panurge.data.parsing.json_files import parse_first_objects, read_entries
from panurge.data.readers.json_lines import add_entries
from panurge.data.splits import SplitList
from panurge.data.types import UNSPLIT, Corpus, Utterance
from panurge.storage.filesystem import Directory
from panurge_models.errors import InputError

_MANIFEST_NAME = re.compile(r"([a-z]{2})_(asr|ast-[a-z]{2})\w*\.jsonl")
_SOURCE_NAMES = ("yodas", "voxpopuli", "ytc", "librilight")


def _find_manifests(directory: Directory) -> list[SplitList]:
    """Return the manifests, those with translations first, so that their rows are kept over the duplicates."""
    sources = [directory, *(directory / name for name in directory.subdirectory_names if name in _SOURCE_NAMES)]
    manifests = [
        SplitList(UNSPLIT, source, name)
        for source in sources
        for name in source.file_names
        if _MANIFEST_NAME.fullmatch(name)
    ]
    return sorted(manifests, key=lambda manifest: "_asr" in manifest.name)


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    manifests = _find_manifests(directory)
    return bool(manifests) and any("audio_filepath" in row for row in parse_first_objects(manifests[0].uri))


def read_splits(directory: Directory, corpus: Corpus) -> None:
    manifests = _find_manifests(directory)
    languages = sorted({manifest.name[:2] for manifest in manifests})
    if len(languages) > 1:
        raise InputError(f"{directory} holds {', '.join(languages)}. Name one language's manifest.")
    corpus.about = corpus.about or "Granary is model-labelled."
    for manifest in manifests:
        corpus.declare_languages(manifest.name[:2], manifest.name.partition("_ast-")[2][:2])
        add_entries(corpus, manifest, read_entries(manifest.uri))
    for split, utterances in corpus.splits.items():
        first_by_segment: dict[tuple[str, float | None], Utterance] = {}
        for utterance in utterances:
            first_by_segment.setdefault((utterance.audio, utterance.offset_seconds), utterance)
        corpus.splits[split] = list(first_by_segment.values())
