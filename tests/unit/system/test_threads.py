"""The pool's threads are reused, hold no task back, and end."""

import queue
import threading

from preflight.system.threads import ThreadPool


def test_a_task_does_not_wait_for_one_that_hangs():
    pool, release, done = ThreadPool(), threading.Event(), threading.Event()
    pool.start(release.wait)
    pool.start(done.set)
    assert done.wait(30)
    release.set()
    pool.close()


def test_threads_are_reused_and_end_once_the_pool_is_closed():
    pool, ran_in = ThreadPool(), queue.SimpleQueue()
    threads = set()
    for _ in range(200):
        pool.start(lambda: ran_in.put(threading.current_thread()))
        threads.add(ran_in.get(timeout=30))
    pool.close()
    for thread in threads:
        thread.join(30)
    assert len(threads) < 200
    assert not any(thread.is_alive() for thread in threads)
