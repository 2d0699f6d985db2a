"""Listens to the job, measures it, and gives the account of its end."""

import contextlib
import threading
from collections.abc import Mapping, Sequence

from preflight.core.redaction import secrets_in
from preflight.explain import Log
from preflight.probes.gpus import sampling_memory
from preflight.report.explanation import render
from preflight.report.layout import wrap
from preflight.run.watch.account import diagnose, ending, peak_lines
from preflight.run.watch.family import Family
from preflight.run.watch.prediction import Predicted
from preflight.run.watch.sampler import Sampler
from preflight.run.watch.survivors import descendants, survivor_lines


class Observer:
    def __init__(self, words: Sequence[str], env: Mapping[str, str], predicted: Predicted) -> None:
        self._env = env
        self._secrets = secrets_in(env, words)
        self._predicted = predicted
        self._output = Log("-", secrets=self._secrets)
        self._hearing = threading.Lock()
        self._trouble: Exception | None = None
        self._own_children: set[int] = set()
        self._sampler = Sampler()
        self._gpu_sampling = contextlib.ExitStack()

    def hear(self, data: bytes) -> None:
        with self._hearing:
            try:
                if not self._trouble:
                    self._output.feed(data)
            except Exception as error:
                self._trouble = error

    def note_own_children(self) -> None:
        """Call it just before the job starts, so that these are not taken for its survivors."""
        self._own_children = {status.pid for status in descendants()}

    def follow(self, pid: int) -> None:
        self._sampler.start(Family(pid))
        self._gpu_sampling.enter_context(sampling_memory(self._env, self._sampler.peaks.note_gpu))

    def account(self, code: int, stopped: bool) -> str:
        self._sampler.stop()
        self._gpu_sampling.close()
        if self._trouble:
            raise self._trouble
        peaks = self._sampler.peaks
        parts = ["\n".join(wrap(ending(code) + (", after a request to stop" if stopped else ""), "preflight: "))]
        if code and not stopped:
            parts.append(render(diagnose(self._output, code, peaks), places=False).rstrip())
        parts += [
            "\n".join(survivor_lines(self._own_children, self._env)),
            "\n".join(peak_lines(peaks, self._predicted)),
        ]
        return "\n" + "\n\n".join(filter(None, parts)) + "\n"
