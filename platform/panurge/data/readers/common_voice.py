"""Common Voice: one language's train.tsv, dev.tsv and test.tsv, and its clips/."""

from collections.abc import Mapping

from panurge.data.parsing.published_tsv import add_published_rows, has_columns, strip_csv_quotes
from panurge.data.parsing.text import clean_text
from panurge.data.types import SPLITS, UNSPLIT, Corpus, Utterance
from panurge.storage.filesystem import Directory

REQUIRED_COLUMNS = ("client_id", "path", "sentence")
VALIDATED_LIST_NAME = "validated.tsv"


def _find_lists(directory: Directory) -> dict[str, str]:
    """Return the URI of each split's list."""
    names = {split: f"{split}.tsv" for split in SPLITS if f"{split}.tsv" in directory.file_names}
    # validated.tsv includes dev and test, so it is read only in a delta release, which has no splits.
    if not names and VALIDATED_LIST_NAME in directory.file_names:
        names = {UNSPLIT: VALIDATED_LIST_NAME}
    return {split: directory.get_file_uri(name) for split, name in names.items()}


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    return any(has_columns(uri, REQUIRED_COLUMNS) for uri in _find_lists(directory).values())


def make_clip_utterance(directory: Directory, cells: Mapping[str, str], location: str) -> Utterance:
    """Convert a row of Common Voice or CoVoST, whose audio is in the clips/ of `directory`."""
    path = cells["path"].strip()
    if path and "." not in path:
        path += ".mp3"
    return Utterance(
        path.removesuffix(".mp3"),
        (directory / "clips").resolve_listed_path(path),
        transcript=clean_text(strip_csv_quotes(cells["sentence"])),
        translation=clean_text(cells.get("translation", "")),
        speaker=cells["client_id"],
        location=location,
    )


def read_splits(directory: Directory, corpus: Corpus) -> None:
    declared_locales: set[str | None] = set()

    def make_utterance(cells: Mapping[str, str], location: str) -> Utterance:
        if (locale := cells.get("locale")) not in declared_locales:
            declared_locales.add(locale)
            corpus.declare_languages(locale)
        return make_clip_utterance(directory, cells, location)

    for split, uri in _find_lists(directory).items():
        add_published_rows(corpus, split, uri, REQUIRED_COLUMNS, make_utterance)
