"""Listens to the job, measures it, and gives the account of its end."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence

from preflight.core.redaction import secrets_in
from preflight.explain import Log
from preflight.probes.gpus import sampling_memory
from preflight.report.explanation import render
from preflight.report.layout import wrap
from preflight.run.watch.account import diagnose, ending, peak_lines
from preflight.run.watch.prediction import Predicted
from preflight.run.watch.process_tree import ProcessTree
from preflight.run.watch.sampler import Sampler
from preflight.run.watch.silence import SilenceWatch
from preflight.run.watch.survivors import descendants, survivor_lines


class Observer:
    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], predicted: Predicted, say: Callable[[str], object]
    ) -> None:
        self._env = env
        self._secrets = secrets_in(env, argv)
        self._predicted = predicted
        self._output = Log("-", secrets=self._secrets)
        self._output_lock = threading.Lock()
        self._error: Exception | None = None
        self._own_children: set[int] = set()
        self._sampler = Sampler()
        self._silence = SilenceWatch(env, say)
        self._gpu_sampling = contextlib.ExitStack()

    def hear(self, data: bytes) -> None:
        """Take a piece of the job's output. An error is kept for `account`, so that the relay goes on."""
        self._silence.hear()
        with self._output_lock:
            try:
                if not self._error:
                    self._output.feed(data)
            except Exception as error:
                self._error = error

    def note_own_children(self) -> None:
        """Call it just before the job starts, so that these are not taken for its survivors."""
        self._own_children = {status.pid for status in descendants()}

    def follow(self, pid: int) -> None:
        self._sampler.start(ProcessTree(pid))
        self._silence.start(pid)
        self._gpu_sampling.enter_context(sampling_memory(self._env, self._sampler.peaks.note_gpu))

    def account(self, code: int, stopped: bool) -> str:
        """Stop measuring, and say how the job ended. `stopped` means that it was asked to."""
        self._silence.stop()
        self._sampler.stop()
        self._gpu_sampling.close()
        if self._error:
            raise self._error
        peaks = self._sampler.peaks
        headline = ending(code)
        if stopped:
            headline += ", after a request to stop"
        parts = ["\n".join(wrap(headline, "preflight: "))]
        if code and not stopped:
            explanation = diagnose(self._output, code, peaks)
            parts.append(render(explanation, places=False).rstrip())
        parts += [
            "\n".join(survivor_lines(self._own_children, self._env)),
            "\n".join(peak_lines(peaks, self._predicted)),
        ]
        return "\n" + "\n\n".join(part for part in parts if part) + "\n"
