"""Tables in spreadsheet workbooks: one file or one sheet for each split, or one table for all."""

from collections.abc import Mapping
from functools import partial

from panurge.data.parsing.workbooks import is_workbook
from panurge.data.readers import table
from panurge.data.splits import add_sibling_lists, has_split_lists
from panurge.data.types import Corpus
from panurge.storage.filesystem import Directory

_MAX_WORKBOOK_COUNT = 200


def find_workbooks(directory: Directory, columns: Mapping[str, str]) -> list[str]:
    candidates = list(filter(is_workbook, directory.file_names))[:_MAX_WORKBOOK_COUNT]
    names = [name for name in candidates if table.is_table(directory.get_file_uri(name), columns)]
    return add_sibling_lists(names, candidates)


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    find_lists = partial(find_workbooks, columns=columns)
    return bool(find_lists(directory)) or has_split_lists(directory, find_lists)


def read_splits(directory: Directory, corpus: Corpus) -> None:
    table.read_tables(directory, corpus, partial(find_workbooks, columns=corpus.columns))
