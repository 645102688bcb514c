"""A `map` on threads, for small workloads and for machines without a cluster. Audio decoders release the GIL."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_MAX_THREAD_COUNT = 32


def map_in_threads(function: Callable[[Any], Any], items: list[Any]) -> Iterator[Any]:
    pool = ThreadPoolExecutor(min(_MAX_THREAD_COUNT, os.cpu_count() or 1))
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the items that have not started
