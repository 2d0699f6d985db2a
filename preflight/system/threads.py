"""Runs what can't be interrupted, such as a call to a name server, in threads that can be left behind."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Result = TypeVar("Result")
Item = TypeVar("Item")
SLOW = 0.005  # seconds for which one item may hold up those behind it


def start_in_turn(waiting: deque[Item], work: Callable[[Item], None]) -> None:
    """Work through the items in a thread, and add a thread whenever one is slow. Returns once all have been taken.

    Threads that all want the interpreter only hold each other up. Raises `RuntimeError` at the limit of threads.
    """

    def take_items() -> None:
        for item in take_all(waiting):
            work(item)

    while waiting:
        thread = threading.Thread(target=take_items, daemon=True)
        thread.start()
        while left := len(waiting):
            thread.join(SLOW)
            if len(waiting) == left:
                break


def take_all(waiting: deque[Item]) -> Iterator[Item]:
    """Take one item after another, from a queue that other threads take from too."""
    while True:
        try:
            yield waiting.popleft()
        except IndexError:
            return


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
