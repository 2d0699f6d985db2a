import time

import pytest

from preflight.core.text import GiB, MiB
from preflight.explain import Log, explain
from preflight.run.watch.account import Predicted, diagnose, ending, peak_lines
from preflight.run.watch.sampler import Peaks, Use


def test_peaks_stand_beside_the_predictions():
    peaks = Peaks(job=3 * GiB, gpus={0: Use(70 * GiB, 80 * GiB), 1: Use(20 * GiB, 80 * GiB)})
    assert list(peak_lines(peaks, Predicted(host=4 * GiB, gpu=19 * GiB, gpus=(1,)))) == [
        "peak  job's RAM  3 GiB (predicted 4 GiB)",
        "peak  GPU 1      20 GiB of 80 GiB (predicted 19 GiB)",
    ]


def test_measurements_decide_only_what_the_output_leaves_open():
    def told(output, **measured):
        log = Log("-")
        log.feed(output.encode())
        return diagnose(log, 1, Peaks(**measured))

    sigkill = "failed (exitcode: -9) local_rank: 0 (pid: 7) of binary: python"
    kill = {"oom_kills": 1, "last_kill": time.monotonic(), "cgroup": Use(47 * GiB, 48 * GiB)}
    found = told("Loading checkpoint shards: 0%\n" + sigkill, **kill)
    assert found.summary == "the cgroup reached its 48 GiB limit and the kernel killed rank 0"
    assert (found.confidence, found.rank, found.phase) == ("high", 0, "loading")
    assert (told("", **kill).cause, told("KeyError: 1", **kill).cause) == ("host-oom", "script-error")
    assert told(sigkill, oom_kills=0).confidence == "low"
    assert told("ncclSystemError: System call failed", shm=Use(64 * MiB, 64 * MiB)).cause == "shm"
    assert told("", shm=Use(MiB, 64 * MiB)).cause == "unknown"


@pytest.mark.parametrize(
    ("code", "cause"),
    [(-9, "host-oom"), (137, "host-oom"), (-7, "shm"), (-1, "hangup"), (-11, "native-crash"), (1, "unknown")],
)
def test_an_exit_code_says_the_same_live_and_in_a_saved_log(code, cause):
    live = diagnose(Log("-"), code, Peaks())
    saved = Log("-")
    saved.feed(f"preflight: {ending(code)}\n".encode())
    assert (live.cause, live.evidence) == (cause, ())
    assert live.summary == explain([saved.close()]).summary
