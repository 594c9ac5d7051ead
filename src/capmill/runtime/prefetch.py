"""Deterministic batching, and an ordered, bounded prefetch queue."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def group_batches(
    items: Iterable[Item], batch_size: int, start_index: int = 0
) -> Iterator[list[Item]]:
    """Yield batches whose boundaries depend only on the items' indices, from `start_index` on.

    A batch affects the rounding of its items, so a resumed run must form the same batches. The
    first batches double in size up to `batch_size`, so that the first result arrives early.
    """
    batch = []
    for count, item in enumerate(items, start_index + 1):
        batch.append(item)
        if count % batch_size == 0 or (count < batch_size and count.bit_count() == 1):
            yield batch
            batch = []
    if batch:
        yield batch


def prefetch_map(
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int, depth: int = 0
) -> Generator[Result, None, None]:
    """Yield `function(item)` in order, each as soon as it is ready.

    A producer thread iterates over `items`, at most `depth` items ahead of the consumer. The
    default is four per thread. An exception of `items` or `function` is raised at its position.
    """
    futures: SimpleQueue[Future[Result] | None] = SimpleQueue()
    capacity, pool = (
        threading.Semaphore(depth or 4 * thread_count),
        ThreadPoolExecutor(thread_count),
    )

    def submit_items(items: Iterable[Item]) -> None:
        try:
            for item in items:
                capacity.acquire()
                futures.put(pool.submit(function, item))  # raises after the shutdown below
        except BaseException as error:
            if isinstance(items, Generator):
                items.close()  # stops any prefetch_map further upstream
            failure: Future[Result] = Future()
            failure.set_exception(error)
            futures.put(failure)
        futures.put(None)

    threading.Thread(target=submit_items, args=[items], daemon=True).start()
    try:
        while future := futures.get():
            yield future.result()
            capacity.release()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        capacity.release()
