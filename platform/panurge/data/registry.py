"""The table of corpus readers, the detection of a directory's layout, and `read_corpus`."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn, Protocol

from panurge.config.schema.data import Layout, Segmentation
from panurge.data.accounting import describe_blind_test, has_blind_test, mark_blind_test, track_reads
from panurge.data.parsing.columns import has_text_column
from panurge.data.parsing.json_files import scan_first_keys
from panurge.data.parsing.text import clean_text, read_lines
from panurge.data.partitioning import complete_splits
from panurge.data.readers import (
    african_accented,
    annotated_recordings,
    common_voice,
    covost,
    fairseq,
    fleurs,
    granary,
    json_document,
    json_lines,
    kaldi,
    lhotse,
    librispeech,
    mediaspeech,
    mls,
    mtedx,
    parquet,
    table,
    voxpopuli,
    workbook,
)
from panurge.data.segmentation import join_sentence_like
from panurge.data.splits import find_split_in_name, list_split_directories
from panurge.data.text_checks import reject_defective_texts
from panurge.data.types import Corpus, Problem, get_problem_split
from panurge.data.unread_lists import report_unread_lists
from panurge.storage.base import StoreError
from panurge.storage.filesystem import MEDIA_EXTENSIONS, Directory, get_basename, read_file_size, resolve_uri
from panurge_models.errors import InputError


class Reader(Protocol):
    """Reads one corpus layout. It is usually a module of `panurge.data.readers`."""

    def can_read(self, directory: Directory, columns: Mapping[str, str], /) -> bool:
        """Return whether `directory` has this layout. `columns` gives the job's column names, by field."""

    def read_splits(self, directory: Directory, corpus: Corpus, /) -> None:
        """Add the utterances and the problems of `directory` to `corpus`."""


# The first reader that can read a directory is used, so specific layouts come before generic ones.
_PRIMARY_READERS: dict[str, Reader] = {
    "mtedx": mtedx,
    "covost": covost,
    "common_voice": common_voice,
    "voxpopuli": voxpopuli,
    "fleurs": fleurs,
    "fairseq": fairseq,
    "mls": mls,
    "african_accented_french": african_accented,
    "kaldi": kaldi,
    "lhotse": lhotse,
    "granary": granary,
    "table": table,
    "jsonl": json_lines,
    "parquet": parquet,
    "mediaspeech": mediaspeech,
}
# Lists are usually exported from these, so they are tried only if no directory has a primary layout.
_FALLBACK_READERS: dict[str, Reader] = {
    "xlsx": workbook,
    "json": json_document,
    "librispeech": librispeech,
    "elan": annotated_recordings.ELAN,
    "textgrid": annotated_recordings.TEXTGRID,
    "srt": annotated_recordings.SUBTITLES,
}
READERS = _PRIMARY_READERS | _FALLBACK_READERS
_GENERIC_SPLIT_CHECKS = {
    "table": table.has_named_splits,
    "jsonl": json_lines.has_named_splits,
    "parquet": parquet.has_named_splits,
}
_LIST_FINDERS = {
    "table": table.find_tables,
    "jsonl": json_lines.find_manifests,
    "xlsx": workbook.find_workbooks,
    "json": json_document.find_documents,
}
# These search subdirectories themselves, so they would match at the root before any other layout could.
_RECURSIVE_LAYOUTS = ("elan", "textgrid", "srt")
_HAND_EDITED_LAYOUTS = ("table", "xlsx", "jsonl", "json", "mediaspeech", *_RECURSIVE_LAYOUTS)
_LAYOUT_LABELS = {"tsv": "table (TSV)", "csv": "table (CSV)", "audiofolder": "table or jsonl (an audio folder)"}
ABOUT_FILE_NAME = "about.txt"
_MAX_ABOUT_LENGTH = 300
_MAX_SEARCH_DEPTH = 3
_MAX_SEARCHED_ENTRY_COUNT = 200
_MAX_NAMED_DIRECTORY_COUNT = 8


class _DetectedCorpus(NamedTuple):
    directory: Directory
    layout: str


def read_corpus(
    path: str | Path,
    segmentation: Segmentation = "utterance",
    columns: Mapping[str, str] | None = None,
    layout: Layout | None = None,
) -> Corpus:
    """Read the lists of a corpus. No audio is decoded.

    Args:
        path: The corpus' directory, or one list in it, on disk or on S3.
        segmentation: `sentence_like` joins consecutive segments.
        columns: By field, the name of its column or tier.
        layout: The layout to read, instead of the detected one.
    """
    try:
        corpus = _read_uri(resolve_uri(path), columns or {}, layout)
    except StoreError as error:
        raise InputError(f"{path} cannot be read. {error}") from error
    if segmentation == "sentence_like":
        if all(utterance.offset_seconds is None for split in corpus.splits.values() for utterance in split):
            raise InputError(f"sentence_like joins segments of longer recordings, and {path} has only whole clips.")
        corpus.splits = {split: join_sentence_like(utterances) for split, utterances in corpus.splits.items()}
    return corpus


def is_corpus(path: str | Path, layout: Layout | None = None) -> bool:
    """Return whether `path` is a corpus. A directory that has one among other files is not, unless it has `layout`."""
    directory = Directory(resolve_uri(path))
    if layout and _find_corpora(directory, {}, layout):
        return True
    for _ in range(_MAX_SEARCH_DEPTH):
        if _detect_primary_layout(directory, {}):
            return True
        if _detect_layout(directory, {}, ("xlsx", "json", "librispeech", "elan")):
            return True
        has_text_files = any(name.lower().endswith((".txt", ".jsonl")) for name in directory.file_names)
        if len(directory.subdirectory_names) != 1 or has_text_files:
            break
        directory /= directory.subdirectory_names[0]
    return False


def format_layout(layout: str) -> str:
    """Return `Corpus.layout` for display, with the value of `data.layout` that selects it where the two differ."""
    return _LAYOUT_LABELS.get(layout, layout)


def check_column_mappings(*corpora: Corpus, key_prefix: str = "--column ") -> None:
    """Raise InputError for a requested column that none of `corpora` has. `key_prefix` starts its option or key."""
    for field, column in corpora[0].columns.items():
        if not any(field in corpus.mapped_columns for corpus in corpora):
            setting = f"{key_prefix}{field}"
            job_key = None if setting.startswith("--") else setting
            raise InputError(f"{setting} has no effect, since no table has a column {column}.", key=job_key)


def _detect_train_list_layout(directory: Directory, columns: Mapping[str, str]) -> str | None:
    """Return the layout of a training list with audio and text that is directly in `directory`, if there is one."""
    names = (name for name in directory.file_names if not name.lower().endswith(MEDIA_EXTENSIONS))
    if "train" not in map(find_split_in_name, names):
        return None
    for layout, find_lists in _LIST_FINDERS.items():
        for name in find_lists(directory, columns):
            uri = directory.get_file_uri(name)
            if find_split_in_name(name) == "train" and (
                layout in ("xlsx", "json")
                or table.is_table(uri, columns)
                or has_text_column(scan_first_keys(uri), columns)
            ):
                return layout
    return None


def _detect_layout(directory: Directory, columns: Mapping[str, str], layouts: Collection[str]) -> str | None:
    """Return the one of `layouts` that `directory` has, if any."""
    layout = next((name for name in layouts if READERS[name].can_read(directory, columns)), None)
    if layout in _GENERIC_SPLIT_CHECKS and len(layouts) > 1:
        # One list of all rows is often left beside the splits that were made from it, in another format.
        for name, has_named_splits in _GENERIC_SPLIT_CHECKS.items():
            if has_named_splits(directory, columns) and READERS[name].can_read(directory, columns):
                return name
    return layout


def _detect_primary_layout(directory: Directory, columns: Mapping[str, str]) -> str | None:
    if table.has_native_tsv(directory):
        return "table"
    layout = _detect_layout(directory, columns, _PRIMARY_READERS)
    if layout and any(name.endswith(".parquet") for name in directory.file_names):
        return layout
    # The directory's own training list takes priority over whatever its subdirectories hold.
    if layout in (None, "parquet") or (layout == "kaldi" and "wav.scp" not in directory.file_names):
        return _detect_train_list_layout(directory, columns) or layout
    return layout


def _search_directories(
    directory: Directory, detect_layout: Callable[[Directory], str | None], depth: int = 0
) -> list[_DetectedCorpus]:
    """Return the corpora in or below `directory`, since an archive often unpacks into nested directories."""
    if layout := detect_layout(directory):
        return [_DetectedCorpus(directory, layout)]
    if depth == _MAX_SEARCH_DEPTH or len(directory.subdirectory_names) > _MAX_SEARCHED_ENTRY_COUNT:
        return []
    if depth and len(directory.file_names) > _MAX_SEARCHED_ENTRY_COUNT:
        return []
    corpora = []
    for name in directory.subdirectory_names:
        corpora += _search_directories(directory / name, detect_layout, depth + 1)
    return corpora


def _find_corpora(root: Directory, columns: Mapping[str, str], layout: str | None) -> list[_DetectedCorpus]:
    def search_layouts(layouts: Collection[str]) -> list[_DetectedCorpus]:
        return _search_directories(root, partial(_detect_layout, columns=columns, layouts=layouts))

    if layout:
        return search_layouts([layout])
    # An m-TEDx pair takes priority over the lists that toolkits derive from it, but not over a user's tables.
    pair_directories = [] if table.has_native_tsv(root) else mtedx.find_pair_directories(root)
    if pair_directories and _detect_train_list_layout(root, columns) not in ("table", "xlsx"):
        return [_DetectedCorpus(directory, "mtedx") for directory in pair_directories]
    return (
        _search_directories(root, partial(_detect_primary_layout, columns=columns))
        or search_layouts([name for name in _FALLBACK_READERS if name not in _RECURSIVE_LAYOUTS])
        or search_layouts(_RECURSIVE_LAYOUTS)
    )


def _read_uri(uri: str, columns: Mapping[str, str], expected_layout: str | None) -> Corpus:
    is_file = read_file_size(uri) is not None
    root = Directory(uri.rpartition("/")[0], get_basename(uri)) if is_file else Directory(uri)
    detected = _find_corpora(root, columns, expected_layout)
    if len(detected) > 1:
        names = [directory.uri.removeprefix(f"{uri}/") for directory, _ in detected[:_MAX_NAMED_DIRECTORY_COUNT]]
        if len(detected) > len(names):
            names.append("...")
        raise InputError(f"{uri} holds {', '.join(names)}. Name one of those directories.")
    if not detected:
        _raise_unknown_layout(root, uri, columns, expected_layout)
    directory, layout = detected[0]

    corpus = Corpus(uri, layout, columns=dict(columns))
    about_uri = directory.get_file_uri(ABOUT_FILE_NAME)
    if read_file_size(about_uri) is not None:
        corpus.about = clean_text(" ".join(read_lines(about_uri)))[:_MAX_ABOUT_LENGTH]
    with track_reads() as read_uris:
        READERS[layout].read_splits(directory, corpus)

    _detect_blind_test(directory, corpus)
    report_unread_lists(root, corpus, read_uris)
    reject_defective_texts(corpus, should_tolerate_few=layout not in _HAND_EDITED_LAYOUTS)
    for split in corpus.splits:
        _drop_duplicate_ids(corpus, split)
    # Stored trials have trained on the whole train split of these two layouts, in mixes, and must keep their ids.
    complete_splits(corpus, directory, should_create_dev=corpus.layout not in ("tsv", "mtedx"))
    if has_blind_test(corpus):
        corpus.about = f"{corpus.about} {describe_blind_test(corpus)}".strip()
    return corpus


def _detect_blind_test(directory: Directory, corpus: Corpus) -> None:
    """Mark a test list whose texts are all empty, or a test directory that has only recordings, as blind."""
    if not corpus.splits.get("train"):
        return
    if utterances := corpus.splits.get("test"):
        has_texts = any(utterance.transcript or utterance.translation for utterance in utterances)
        if not has_texts and not corpus.get_problems("test"):
            corpus.splits["test"] = []
            mark_blind_test(corpus, utterances[0].location.rpartition(":")[0])
    elif "test" not in corpus.splits:
        for name in list_split_directories(directory, _has_only_recordings):
            if find_split_in_name(name) == "test":
                mark_blind_test(corpus, directory.get_file_uri(name))


def _has_only_recordings(directory: Directory) -> bool:
    return bool(directory.file_names) and all(name.lower().endswith(MEDIA_EXTENSIONS) for name in directory.file_names)


def _drop_duplicate_ids(corpus: Corpus, split: str) -> None:
    """Keep the first utterance of `split` with each id, and record the others as problems."""
    locations: dict[str, str] = {}
    unique_utterances = []
    for utterance in corpus.splits[split]:
        if utterance.id in locations:
            message = f"the id {utterance.id} is also that of {locations[utterance.id]}."
            corpus.problems.append(Problem(utterance.location, message, get_problem_split(split)))
        else:
            locations[utterance.id] = utterance.location
            unique_utterances.append(utterance)
    corpus.splits[split] = unique_utterances


def _raise_unknown_layout(directory: Directory, uri: str, columns: Mapping[str, str], layout: str | None) -> NoReturn:
    """Raise an InputError with the most specific reason why no reader can read `directory`."""
    if not directory.file_names and not directory.subdirectory_names:
        raise InputError(f"{uri} is not a directory, or is empty.")
    if layout in (None, "table", "xlsx"):
        table.check_candidates(directory, columns)
    if layout in (None, "jsonl", "json"):
        json_lines.check_candidates(directory, columns)
    if layout:
        raise InputError(
            f"{uri} has no corpus in the {layout} layout. Correct the job's layout key or --layout, or omit it.",
            key="data.layout",
        )
    for name in directory.file_names:
        if name.lower().endswith(".numbers"):
            raise InputError(f"{directory.get_file_uri(name)} is a Numbers document. Export it as CSV or .xlsx.")
        if name.lower().endswith((".tar", ".tar.gz", ".tgz", ".zip")):
            raise InputError(f"{directory.get_file_uri(name)} is an archive. Unpack it.")
    raise InputError(
        f"{uri} is in no known layout. Give a download as it unpacks, or a table or JSON Lines with audio "
        f"and a transcript or a translation. The layouts are {', '.join(READERS)}."
    )
