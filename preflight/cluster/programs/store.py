"""Holds a torch TCPStore for preflight: each line of input is a call, and gets one line in reply."""

from __future__ import annotations

import contextlib
import json
import os
import select
import sys
import threading
import time
from datetime import timedelta
from typing import Any

PULSE = 0.5  # seconds between signs of life
ABSENT = "?"


class StoreHolder:
    """Its methods are the calls that preflight can make."""

    def __init__(self) -> None:
        from torch.distributed import TCPStore

        # Without wait_for_workers=False, a client would count as a node in a real launcher's store.
        self.open: Any = lambda address, port, serves: TCPStore(
            address, port, is_master=serves, timeout=timedelta(seconds=10), wait_for_workers=False
        )
        self.pulse_key = ""

    def serve(self, port: int, key: str, value: str) -> None:
        self.server = self.open("127.0.0.1", port, True)  # it listens on every address
        self.server.set(key, value)

    def connect(self, address: str, port: int) -> None:
        self.client = self.open(address, port, False)

    def read(self, keys: list[str]) -> list[str | None]:
        # Unlike get, compare_set doesn't wait for a key, and unlike check, every torch has it. This one never writes.
        values = (self.client.compare_set(key, ABSENT, ABSENT).decode() for key in keys)
        return [None if value == ABSENT else value for value in values]

    def write(self, key: str, value: str) -> None:
        self.client.set(key, value)

    def add(self, key: str, amount: int) -> Any:
        return self.client.add(key, amount)

    def size(self) -> Any:
        return self.client.num_keys()

    def pulse_at(self, key: str) -> None:
        self.pulse_key = key

    def pulse(self, value: str) -> None:
        if self.pulse_key:
            with contextlib.suppress(RuntimeError):
                self.write(self.pulse_key, value)


def end_with_preflight() -> None:
    """Exit once our input closes, as it does however preflight ends. The main thread may be stuck in torch."""
    hangup = select.poll()
    hangup.register(0, 0)
    hangup.poll()
    time.sleep(PULSE)
    os._exit(0)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    threading.Thread(target=end_with_preflight, daemon=True).start()
    store = StoreHolder()
    print(json.dumps({"value": "ready"}), file=replies)
    while True:
        store.pulse(str(int(time.monotonic() / PULSE)))
        if not select.select([0], [], [], PULSE)[0]:
            continue
        line = sys.stdin.readline()
        if not line:
            break
        name, *arguments = json.loads(line)
        try:
            reply = {"value": getattr(store, name)(*arguments)}
        except (RuntimeError, ValueError, OSError) as error:
            reply = {"error": str(error).partition("\n")[0]}
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(reply), file=replies)
    store.pulse("gone")
    with contextlib.suppress(AttributeError, RuntimeError):
        store.size()  # a write has no reply, so this sees it through
    os._exit(0)


if __name__ == "__main__":
    main()
