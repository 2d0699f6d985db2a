"""A real Slurm signals a watched job as it does one that runs alone."""

import shlex
import sys

from tests.support.daemons import SLURM, start_slurm, wait_for
from tests.support.hosts import cluster

JOB = """
import signal, sys, time
log = open(sys.argv[1], "w", buffering=1)
signal.pthread_sigmask(signal.SIG_BLOCK, wanted := [signal.SIGUSR1, signal.SIGTERM, signal.SIGCONT])
print("ready", file=log)
seconds = 120
while received := signal.sigtimedwait(wanted, seconds):
    print(signal.Signals(received.si_signo).name, file=log)
    if received.si_signo == signal.SIGTERM:
        seconds = 2
print("saving", flush=True)
print("saved", file=log)
"""


def test_scancel_reaches_a_watched_job_as_it_would_alone(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    with cluster(2, needs=SLURM) as (login, node):
        env = start_slurm(login, [node], tmp_path / "slurm")

        def signals_seen(name, *prefix):
            log = tmp_path / name
            script = "exec " + shlex.join([*prefix, sys.executable, "job.py", name])
            job = login.run("sbatch", "--parsable", "--wrap", script, env=env, cwd=tmp_path).stdout.strip()
            wait_for(lambda: log.exists() and log.read_text(), "the job")
            login.run("scancel", "--batch", "--signal=USR1", job, env=env)
            wait_for(lambda: "SIGUSR1" in log.read_text(), "the warning")
            login.run("scancel", job, env=env)
            wait_for(lambda: "saved" in log.read_text(), "the save")
            return sorted(log.read_text().split())

        alone = signals_seen("alone")
        watched = signals_seen("watched", sys.executable, "-m", "preflight", "run", "--watch", "--only", "cpu", "--")
    assert watched == alone
    assert watched.count("SIGTERM") == 1
