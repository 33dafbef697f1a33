"""Tasks on this process's threads."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from distmmf.runtime.memory import USABLE_SHARE, core_count, machine_memory
from distmmf.runtime.native import single_threaded_blas
from distmmf.runtime.progress import Advance

Item = TypeVar("Item")
Result = TypeVar("Result")

_LEAST_BYTES_PER_THREAD = 400_000_000
_MOST_READING_THREADS = 4


class Threads:
    """The process counts as one worker, whose threads share its memory limit."""

    def __init__(self, memory_limit: int | None, most_threads: int | None = None) -> None:
        usable = int((memory_limit or machine_memory()) * USABLE_SHARE)
        self.slots = max(1, min(most_threads or core_count(), usable // _LEAST_BYTES_PER_THREAD))
        self.memory = usable // self.slots
        self._pool = ThreadPoolExecutor(self.slots, thread_name_prefix="distmmf")

    def map(
        self, label: str, work: Callable[[Any], Any], items: Sequence[Any], advance: Advance
    ) -> list[Any]:
        def run(item: Any) -> Any:
            with single_threaded_blas():
                result = work(item)
            advance()
            return result

        if len(items) == 1:
            return [run(items[0])]
        # Some BLAS libraries take the limit for each thread, others only from the thread that last set one.
        with single_threaded_blas():
            futures = [self._pool.submit(run, item) for item in items]
            try:
                wait(futures, return_when=FIRST_EXCEPTION)
            finally:
                for future in futures:
                    future.cancel()
            # Tasks still running after a failure would write into scratch while it is being removed.
            started = [future for future in futures if not future.cancelled()]
            wait(started)
        return [future.result() for future in started]

    def reduce(
        self,
        label: str,
        work: Callable[[Any], Any],
        items: Sequence[Any],
        combine: Callable[[Any, Any], Any],
        advance: Advance,
    ) -> Any:
        """Whoever finishes the second of two siblings combines them, so few partial results exist at once."""
        waiting: dict[tuple[int, int], Any] = {}
        guard = threading.Lock()

        def climb(position: int) -> None:
            value, width = work(items[position]), len(items)
            while width > 1:
                if position ^ 1 < width:
                    with guard:
                        if (width, position ^ 1) not in waiting:
                            waiting[width, position] = value
                            return
                        sibling = waiting.pop((width, position ^ 1))
                    value = combine(sibling, value) if position % 2 else combine(value, sibling)
                position, width = position // 2, (width + 1) // 2
            waiting[1, 0] = value

        self.map(label, climb, range(len(items)), advance)
        return waiting[1, 0]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def read_ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on a few threads, outside any job. It holds only a few results at a time."""
    threads = reading_threads()
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (result.result() for result in pending)


def reading_threads() -> int:
    return min(core_count(), _MOST_READING_THREADS)
