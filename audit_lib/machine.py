"""What this machine offers."""

import atexit
import gc
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_THREADS = 2


def cores() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_ahead(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map` for work that polars does, in threads that stay only a few items ahead."""
    with ThreadPoolExecutor(_THREADS) as pool:
        running: deque[Future[_Result]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > _THREADS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def collect_garbage_seldom() -> None:
    """Imports and frames make many objects and few cycles, so the default mostly wastes time."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # the collections at exit would take a second
