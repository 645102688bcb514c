"""Finds the lists around a corpus that its reader has not read, and gives the reason for each."""

import logging
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping

from panurge.data.accounting import is_marked_unread, mark_unread
from panurge.data.parsing.columns import has_audio_column, has_text_column
from panurge.data.parsing.csv import AUDIO_FILE_NAME
from panurge.data.parsing.json_files import JSON_SUFFIXES, scan_first_keys
from panurge.data.parsing.text import read_first_lines
from panurge.data.parsing.workbooks import is_workbook
from panurge.data.readers import librispeech, mediaspeech, table
from panurge.data.splits import find_split_in_name, is_numbered_split_name, is_split_name
from panurge.data.types import Corpus, ListFileError
from panurge.storage.filesystem import MEDIA_EXTENSIONS, Directory, get_basename, get_stem, is_readable
from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

# On S3, each directory and each inspected file costs a request.
_MAX_DIRECTORY_COUNT = 300
_MAX_INSPECTED_FILE_COUNT = 200
_MAX_NAMED_FILE_COUNT = 8
_LIST_NAME = re.compile(r"transcripts\.txt|.*\.(parquet|eaf|textgrid|srt|vtt|trs|stm|numbers)", re.IGNORECASE)
_LAYOUT_REASON = "not part of the {layout} layout; name it as a corpus, or set data.layout"


def report_unread_lists(root: Directory, corpus: Corpus, read_uris: set[str]) -> None:
    """Add every list under `root` that is neither in `read_uris` nor a source of rows to `corpus.unread_lists`."""
    sources: dict[str, str] = {}
    audio_directories: set[str] = set()
    for split, utterances in corpus.splits.items():
        sources |= dict.fromkeys((utterance.location.rpartition(":")[0] for utterance in utterances), split)
        audio_directories.update(utterance.audio.rpartition("/")[0] for utterance in utterances)
    used = read_uris | sources.keys() | {problem.location.rpartition(":")[0] for problem in corpus.problems}
    list_directories = _collect_ancestors({uri.rpartition("/")[0] for uri in used})
    audio_directories = _collect_ancestors(audio_directories)
    split_sources = {split: uri.removeprefix(f"{root}/") for uri, split in reversed(sources.items())}

    def report_list(uri: str, detail: str = "") -> None:
        if not is_marked_unread(corpus, uri):
            split = find_split_in_name(get_basename(uri))
            reason = detail or _LAYOUT_REASON.format(layout=corpus.layout)
            if not detail and split in split_sources:
                reason = f"the {split} split is read from {split_sources[split]}"
            mark_unread(corpus, uri, reason)

    queue = deque([root])
    for _ in range(_MAX_DIRECTORY_COUNT):
        if not queue:
            return
        directory = queue.popleft()
        is_used = directory.uri in list_directories
        has_audio = directory.uri in audio_directories
        if is_marked_unread(corpus, directory.uri):
            continue
        if not is_used and (
            _is_list_directory(directory) or (not has_audio and mediaspeech.has_sidecar_texts(directory))
        ):
            report_list(directory.uri)
            continue
        for uri, detail in _find_unread_files(directory, used, corpus):
            report_list(uri, detail)
        # Below these are only a corpus' speaker and chapter directories.
        if (is_used or not has_audio) and not librispeech.is_subset(directory):
            queue += (
                directory / name
                for name in sorted(directory.subdirectory_names, key=lambda name: not find_split_in_name(name))
            )


def _collect_ancestors(directories: set[str]) -> set[str]:
    ancestors = set()
    for directory in directories:
        while directory and directory not in ancestors:
            ancestors.add(directory)
            directory = directory.rpartition("/")[0]
    return ancestors


def _is_list_directory(directory: Directory) -> bool:
    """Return whether `directory` is one split in Kaldi's, MuST-C's or LibriSpeech's layout."""
    has_segment_list = "txt" in directory.subdirectory_names and any(
        name.endswith(".yaml") for name in (directory / "txt").file_names
    )
    return "wav.scp" in directory.file_names or has_segment_list or librispeech.is_subset(directory)


def _find_unread_files(directory: Directory, used: set[str], corpus: Corpus) -> Iterator[tuple[str, str]]:
    """Yield each unread list with its header error, if any. Many files of one type are yielded as one pattern."""
    suffixes = (*table.TABLE_SUFFIXES, *JSON_SUFFIXES, ".txt", ".csv.gz", ".tsv.gz")
    names = [name for name in directory.file_names if not name.lower().endswith(MEDIA_EXTENSIONS)]
    names = [name for name in names if directory.get_file_uri(name) not in used]
    names = [name for name in names if not is_marked_unread(corpus, directory.get_file_uri(name))]
    candidates = [name for name in names if name.lower().endswith(suffixes) or is_workbook(name)]
    candidates.sort(key=lambda name: (not is_split_name(get_stem(name)), name.lower().endswith(".txt")))
    lists = {name for name in names if _LIST_NAME.fullmatch(name) or name == "wav.scp"}
    lists |= {
        name
        for name in candidates[:_MAX_INSPECTED_FILE_COUNT]
        if _is_probable_list(directory.get_file_uri(name), corpus.columns)
    }
    by_suffix = defaultdict(list)
    for name in sorted(lists):
        by_suffix[name.rpartition(".")[2]].append(directory.get_file_uri(name))
    for suffix, uris in by_suffix.items():
        if len(uris) > _MAX_NAMED_FILE_COUNT:
            yield (
                directory.get_file_uri(f"*.{suffix}"),
                f"{len(uris)} files, {_LAYOUT_REASON.format(layout=corpus.layout)}",
            )
        else:
            yield from ((uri, _describe_header_error(uri, corpus.columns)) for uri in uris)


def _is_probable_list(uri: str, columns: Mapping[str, str]) -> bool:
    name = get_basename(uri).lower()
    if is_split_name(name.partition(".")[0]) or (is_numbered_split_name(name) and not name.endswith(".txt")):
        return True
    if not is_readable(uri):
        return bool(find_split_in_name(name))
    try:
        if name.endswith(JSON_SUFFIXES):
            keys = scan_first_keys(uri)
            has_fields = has_audio_column(keys, columns) and bool(
                find_split_in_name(name) or has_text_column(keys, columns)
            )
            return has_fields or not keys.isdisjoint(("supervisions", "recording_id", "wrd"))
        if is_workbook(name):
            return bool(find_split_in_name(name)) or table.is_table(uri, columns)
        lines = read_first_lines(uri)
    except InputError:
        logger.debug("Failed to inspect %s", uri, exc_info=True)
        return bool(find_split_in_name(name))
    if 2 * sum(bool(AUDIO_FILE_NAME.search(line)) for line in lines) >= len(lines) > 0:
        return True
    return not name.endswith(".txt") and bool(find_split_in_name(name) or table.is_table(uri, columns))


def _describe_header_error(uri: str, columns: Mapping[str, str]) -> str:
    if uri.lower().endswith(table.TABLE_SUFFIXES) or is_workbook(uri):
        try:
            table.check_header(uri, columns)
        except InputError as error:
            logger.debug("%s has no usable header", uri, exc_info=True)
            reason = error.reason if isinstance(error, ListFileError) else str(error)
            # The first sentence gives the cause, and the rest is advice.
            return reason.partition(". ")[0]
    return ""
