"""fairseq's speech-to-text TSV files: id, audio, n_frames and tgt_text, and optionally src_text."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress

import yaml

from panurge.data.parsing.published_tsv import (
    add_published_rows,
    has_columns,
    map_cells,
    read_header,
    read_rows,
    split_escaped_cells,
)
from panurge.data.parsing.text import clean_text, read_first_lines
from panurge.data.shards.audio_loading import format_byte_range
from panurge.data.splits import assign_splits
from panurge.data.types import Corpus, Utterance
from panurge.storage.filesystem import Directory, open_uri, read_file_size
from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

_REQUIRED_COLUMNS = ("id", "audio", "tgt_text")
_MAX_LIST_COUNT = 200
_FILE_SLICE = re.compile(r"(?P<path>.+\.(?P<extension>\w+)):(?P<offset>\d{1,15}):(?P<size>\d{1,9})")
_NUMPY_MAGIC = b"\x93NUMPY"


def _find_lists(directory: Directory) -> list[str]:
    names = [name for name in directory.file_names if name.endswith(".tsv") and "tst-HE" not in name]
    return [name for name in names[:_MAX_LIST_COUNT] if has_columns(directory.get_file_uri(name), _REQUIRED_COLUMNS)]


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    return bool(_find_lists(directory))


def _find_task(name: str) -> str | None:
    """Return `st` or `asr` if a word of the file name is one."""
    return next((word for word in re.split(r"[_.]", name) if word in ("st", "asr")), None)


def read_splits(directory: Directory, corpus: Corpus) -> None:
    names = _find_lists(directory)
    translation_names = [name for name in names if _find_task(name) == "st"]
    # If one list was named as the corpus, `directory` hides the others, which may have its transcripts.
    full_directory = Directory(directory.uri)
    sibling_names = _find_lists(full_directory) if translation_names else []
    for split, name in assign_splits(translation_names or names, directory, corpus):
        asr_prefix = f"{name.partition('_st')[0]}_asr"
        asr_uris = [full_directory.get_file_uri(sibling) for sibling in sibling_names if sibling.startswith(asr_prefix)]
        _read_list(full_directory, name, _read_transcripts(asr_uris), split, corpus)


def _read_transcripts(asr_uris: list[str]) -> dict[str, str]:
    """Return the targets of the ASR lists, by utterance id."""
    transcripts = {}
    for uri in asr_uris:
        header, rows = read_rows(uri, _REQUIRED_COLUMNS)
        for _, row in rows:
            # The utterance of an invalid row has no transcript, which is reported if one is needed.
            with suppress(ValueError):
                cells = map_cells(header, row, _REQUIRED_COLUMNS)
                transcripts[cells["id"]] = cells["tgt_text"]
    return transcripts


def _find_configured_audio_root(directory: Directory) -> Directory | None:
    """Return the `audio_root` of a config*.yaml, if it exists on this machine."""
    for name in filter(re.compile(r"config.*\.yaml").fullmatch, directory.file_names):
        for line in read_first_lines(directory.get_file_uri(name)):
            if not line.startswith("audio_root:"):
                continue
            try:
                path = yaml.load(line, yaml.BaseLoader)["audio_root"]
                root = Directory(directory.resolve_listed_path(path).rstrip("/"))
            except yaml.YAMLError, ValueError, TypeError:
                logger.debug("Ignored the audio_root of %s", directory.get_file_uri(name), exc_info=True)
                continue
            if root.file_names or root.subdirectory_names:
                return root
    return None


def _find_audio_directory(directory: Directory, list_uri: str) -> Directory:
    if root := _find_configured_audio_root(directory):
        return root
    audio_index = read_header(list_uri).index("audio")
    rows = map(split_escaped_cells, read_first_lines(list_uri)[1:])
    paths = [re.sub(r":\d+:\d+$", "", row[audio_index]) for row in rows if len(row) > audio_index]
    return directory.find_base_directory(paths)


def _has_features(archive_uri: str, offset_bytes: int) -> bool:
    if read_file_size(archive_uri) is None:
        return False
    with open_uri(archive_uri) as file:
        file.seek(offset_bytes)
        return file.read(len(_NUMPY_MAGIC)) == _NUMPY_MAGIC


def _read_list(directory: Directory, name: str, transcripts: Mapping[str, str], split: str, corpus: Corpus) -> None:
    uri = directory.get_file_uri(name)
    task = _find_task(name)
    audio_directory = _find_audio_directory(directory, uri)
    checked_archives: set[str] = set()

    def resolve_audio(value: str, location: str) -> tuple[str, str]:
        """Return the URI of the file, and the byte range in it if it is a zip archive."""
        file_slice = _FILE_SLICE.fullmatch(value)
        audio = audio_directory.resolve_listed_path(file_slice["path"] if file_slice else value)
        part = ""
        has_features = audio.endswith(".npy")
        if file_slice:
            if file_slice["extension"] != "zip":
                raise ValueError("only a zip file can be sliced. For a part of a recording, use a table with offsets.")
            part = format_byte_range(int(file_slice["offset"]), int(file_slice["size"]))
            has_features = audio not in checked_archives and _has_features(audio, int(file_slice["offset"]))
            checked_archives.add(audio)
        if has_features:
            raise InputError(
                f"{location}: {audio} holds features, and Panurge needs the audio. "
                "Prepare it with --use-audio-input, or name the corpus itself."
            )
        return audio, part

    def make_utterance(cells: dict[str, str], location: str) -> Utterance:
        audio, part = resolve_audio(cells["audio"], location)
        source_text = cells.get("src_text", transcripts.get(cells["id"]))
        target_text = clean_text(cells["tgt_text"])
        source_language = cells.get("src_lang")
        target_language = cells.get("tgt_lang")
        if task == "asr" or (source_language and source_language == target_language):
            transcript = target_text
            translation = ""
        else:
            # If nothing says which text the target is, it serves as whichever the job needs.
            is_translation = task == "st" or source_text is not None
            transcript = clean_text(source_text or "") if is_translation else target_text
            translation = target_text
        corpus.declare_languages(
            target_language if task == "asr" else source_language, target_language if translation else None
        )
        return Utterance(
            clean_text(cells["id"]),
            audio,
            transcript=transcript,
            translation=translation,
            speaker=cells.get("speaker", ""),
            location=location,
            part=part,
        )

    add_published_rows(corpus, split, uri, _REQUIRED_COLUMNS, make_utterance)
