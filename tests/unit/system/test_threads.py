"""Items are worked on once each, and none waits for one that hangs."""

import queue
import threading
from collections import deque

from preflight.system.threads import start_in_turn


def test_an_item_does_not_wait_for_those_that_hang():
    release, done = threading.Event(), threading.Event()
    start_in_turn(deque([release.wait, release.wait, done.set]), lambda task: task())
    assert done.wait(30)
    release.set()


def test_quick_items_are_each_taken_once_and_share_threads():
    results = queue.SimpleQueue()
    start_in_turn(deque(range(200)), lambda number: results.put((number, threading.current_thread())))
    numbers, threads = zip(*(results.get(timeout=30) for _ in range(200)), strict=True)
    assert sorted(numbers) == list(range(200))
    assert len(set(threads)) < 200
