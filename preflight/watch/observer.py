"""Listens to the job, measures it, and gives the account of its end."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from preflight.clean.ending import end, is_alive, send
from preflight.explain import Log
from preflight.probes.gpus import sampling_memory
from preflight.redaction import secrets_in
from preflight.report.explanation import render
from preflight.report.layout import wrap
from preflight.text import count, listing
from preflight.watch.account import diagnose, ending, peak_lines
from preflight.watch.family import Family
from preflight.watch.prediction import Predicted
from preflight.watch.sampler import Sampler

LINGERING = 1.0  # seconds that a process may take to follow its launcher
STOPPING = 35.0  # torchrun gives its ranks 30 s, in which they may be saving


class Observer:
    def __init__(self, words: Sequence[str], env: Mapping[str, str], predicted: Predicted) -> None:
        self._env = env
        self._secrets = secrets_in(env, words)
        self._predicted = predicted
        self._output = Log("-", secrets=self._secrets)
        self._hearing = threading.Lock()
        self._trouble: Exception | None = None
        self._sampler = Sampler()
        self._gpu_sampling = contextlib.ExitStack()

    def hear(self, data: bytes) -> None:
        with self._hearing:
            try:
                if not self._trouble:
                    self._output.feed(data)
            except Exception as error:
                self._trouble = error

    def follow(self, pid: int) -> None:
        self._family = Family(pid)
        self._sampler.start(self._family)
        self._gpu_sampling.enter_context(sampling_memory(self._env, self._sampler.peaks.note_gpu))

    def end_survivors(self) -> None:
        """A shell that is asked to stop leaves its launcher running. Each process is asked once its parent has gone."""
        self._sampler.stop()
        left, asked, until = self._family.members(), set(), time.monotonic() + STOPPING
        while (left := list(filter(is_alive, left))) and time.monotonic() < until:
            pids = {each.pid for each in left}
            for each in left:
                if each.parent not in pids and each not in asked:
                    asked.add(each)
                    send(each, signal.SIGTERM)
            time.sleep(0.05)
        end(left, grace=0)

    def account(self, code: int, stopped: bool) -> str:
        self._sampler.stop()
        self._gpu_sampling.close()
        if self._trouble:
            raise self._trouble
        peaks = self._sampler.peaks
        parts = ["\n".join(wrap(ending(code) + (", after a request to stop" if stopped else ""), "preflight: "))]
        if code and not stopped:
            parts.append(render(diagnose(self._output, code, peaks), places=False).rstrip())
        parts += ["\n".join(self._survivors()), "\n".join(peak_lines(peaks, self._predicted))]
        return "\n" + "\n\n".join(filter(None, parts)) + "\n"

    def _survivors(self) -> Iterator[str]:
        family, until = self._family, time.monotonic() + LINGERING
        ranks = [each for each in family.members() if each.pid in family.ranks and not family.is_worker(each)]
        while (ranks := list(filter(is_alive, ranks))) and time.monotonic() < until:
            time.sleep(0.05)
        if ranks:
            names = listing(f"rank {family.ranks[each.pid]} (pid {each.pid})" for each in ranks)
            yield from wrap(f"{count(len(ranks), 'rank')} outlived the launcher: {names}. To end what is left:")
            yield "  preflight clean"
