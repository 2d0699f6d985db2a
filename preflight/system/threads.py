"""Runs what can't be interrupted, such as a call to a name server, in threads that can be left behind."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Result = TypeVar("Result")


def side_by_side(tasks: Sequence[Callable[[], Result]], seconds: float, late: Result) -> list[Result]:
    """Run the tasks at once, and return their results; `late` for each that isn't there in time."""
    results = [late] * len(tasks)

    def work(index: int) -> None:
        results[index] = tasks[index]()

    threads = [threading.Thread(target=work, args=(index,), daemon=True) for index in range(len(tasks))]
    until = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(until - time.monotonic(), 0))
    return list(results)
