"""Runs what can't be interrupted, such as a call to a name server, in threads that can be left behind."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Result = TypeVar("Result")

Inbox = queue.SimpleQueue[Callable[[], None] | None]  # one thread's tasks, and then None
SLOW = 0.005  # the most seconds that a task waits for an idle thread


class ThreadPool:
    """Runs quick tasks in turn in one thread, and adds a thread whenever all of them are slow.

    Threads that all want the interpreter only hold each other up. Unlike the standard library's pool, this one never
    waits for a thread to end, not even when Python exits.
    """

    def __init__(self) -> None:
        self._inboxes: list[Inbox] = []
        self._idle: queue.SimpleQueue[Inbox] = queue.SimpleQueue()

    def start(self, task: Callable[[], None]) -> None:
        """Hand a task to a thread. Raises `RuntimeError` at the limit of threads."""
        if self._inboxes:
            with contextlib.suppress(queue.Empty):
                self._idle.get(timeout=SLOW).put(task)
                return
        inbox = Inbox()
        inbox.put(task)
        threading.Thread(target=self._serve, args=(inbox,), daemon=True).start()
        self._inboxes.append(inbox)

    def close(self) -> None:
        """Have each thread end once it is idle."""
        for inbox in self._inboxes:
            inbox.put(None)

    def _serve(self, inbox: Inbox) -> None:
        while task := inbox.get():
            task()
            self._idle.put(inbox)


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
