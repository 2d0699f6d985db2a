"""Runs the job once in a sandbox, and watches it until it ends, crashes, hangs or has used its time."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from preflight.core.text import KiB, size
from preflight.facts.smoke import Crash, Wait
from preflight.smoke.hook import events, outputs
from preflight.smoke.launch import SmokeLaunch
from preflight.smoke.transcript import Transcript
from preflight.system.sandbox import Protection, Sandbox

LOOK = 0.1  # seconds between two looks
WEIGH_EVERY = 1.0
MEMORY_SHARE = 0.7  # of what was available
OUTPUT_TAIL = 256 * KiB
# Seconds for which every rank must have waited. NCCL takes its time to connect, and so do ranks that are meeting.
PATIENCE = {"cpu": 3.0, "cuda": 15.0}
MEETING_PATIENCE = 20.0
# A loop that we can't shorten is left after so many steps and so many seconds.
ENDLESS = ((30, 8.0), (4, 60.0))
DIED_OF_A_SIGNAL = re.compile(
    r"exitcode *: *-(?!15)\d|return code = -(?!15)\d|Fatal Python error|Root Cause[^=]*SIGTERM"
)

Ending = Literal["passed", "endless", "crashed", "hung", "timed out", "too large"]


@dataclass(frozen=True, kw_only=True)
class SmokeAttempt:
    launch: SmokeLaunch
    ending: Ending
    transcript: Transcript
    protection: Protection
    seconds: float
    output: str = ""
    crash: Crash | None = None
    waits: tuple[Wait, ...] = ()
    refused: tuple[str, ...] = ()  # what the sandbox is known to have refused
    overflowed: bool = False  # the job wrote more than the sandbox holds
    displaced: frozenset[str] = frozenset()  # the names of files and folders that are not where the job put them

    @property
    def changes(self) -> dict[str, tuple[str, ...]]:
        """All that we changed, by kind."""
        plan = self.launch.plan
        changes = self.transcript.changes()
        if not self.launch.wants_gpus:  # libraries only asked whether there is one
            changes.pop("stand-in", None)
        if plan.job_ranks != plan.ranks:
            changes["ranks"] = (f"{plan.ranks} ranks, not {plan.job_ranks or 'as many as there are GPUs'}",)
        if not self.protection.writes_vanish:
            changes["sandbox"] = (*changes.get("sandbox", ()), "writes outside a scratch folder are refused")
        return changes


def attempt(launch: SmokeLaunch, end: float, show: Callable[[str], None]) -> SmokeAttempt:
    """Run the job until `end` at the latest. `show` hears of its stage. Raises `Unavailable` without a sandbox."""
    began = time.monotonic()
    paths = [*launch.argv, *(str(cache) for cache in (launch.hub_cache, launch.data_cache) if cache)]
    with Sandbox(launch.cwd, gpus=bool(launch.gpus), loopback=True, paths=paths) as sandbox:
        folder = sandbox.scratch / events.FOLDER
        folder.mkdir()
        transcript = Transcript(folder)
        sandbox.start(launch.argv, _environment(launch, sandbox))
        try:
            ending, waits = _watch(sandbox, transcript, launch, end, show)
        finally:
            sandbox.kill()
        transcript.catch_up()
        output = _tail(sandbox.output)
        crash = None
        if ending == "crashed":
            crash = transcript.first_crash()
            if crash is None and not DIED_OF_A_SIGNAL.search(output):
                waits = transcript.abandoned()
            if waits:
                ending = "hung"
            elif crash is None:
                crash = Crash(
                    message=_exit_text(sandbox.returncode), stage=transcript.stage, steps=transcript.lead().steps
                )
        return SmokeAttempt(
            launch=launch,
            ending=ending,
            transcript=transcript,
            protection=sandbox.protection,
            seconds=time.monotonic() - began,
            output=output,
            crash=crash,
            waits=waits,
            refused=tuple(sandbox.refused),
            overflowed=sandbox.overflowed,
            displaced=_displaced(sandbox),
        )


def _displaced(sandbox: Sandbox) -> frozenset[str]:
    """Name what the sandbox refused to write, and what the hook wrote in the scratch folder instead."""
    names = {os.path.basename(refusal) for refusal in sandbox.refused if refusal.startswith("a write")}
    shadows = sandbox.scratch / outputs.SHADOWS
    for parent, folders, files in os.walk(shadows):
        real = Path("/", os.path.relpath(parent, shadows))
        names.update(files, (name for name in folders if not os.path.exists(real / name)))
    return frozenset(names)


def _environment(launch: SmokeLaunch, sandbox: Sandbox) -> dict[str, str]:
    scratch = sandbox.scratch
    plan = launch.plan._replace(scratch=str(scratch), read_only=sandbox.protection.read_only)
    env = {**launch.env, **plan.to_environment(), "MLFLOW_TRACKING_URI": f"sqlite:///{scratch}/mlflow.db"}
    if launch.fetched:
        env["HF_HUB_CACHE"] = env["HUGGINGFACE_HUB_CACHE"] = str(_joint_cache(launch, launch.fetched, scratch / "hub"))
        env.pop("TRANSFORMERS_CACHE", None)
    return env


def _joint_cache(launch: SmokeLaunch, fetched: Path, joint: Path) -> Path:
    """Make a cache of what we fetched, with links to all else that the job's own cache holds."""
    shutil.copytree(fetched, joint, symlinks=True)
    if launch.hub_cache:
        for repository in launch.hub_cache.glob("*--*"):
            with contextlib.suppress(FileExistsError):
                (joint / repository.name).symlink_to(repository)
    return joint


def _watch(
    sandbox: Sandbox, transcript: Transcript, launch: SmokeLaunch, end: float, show: Callable[[str], None]
) -> tuple[Ending, tuple[Wait, ...]]:
    memory_limit = MEMORY_SHARE * psutil.virtual_memory().available
    next_weighing = time.monotonic() + WEIGH_EVERY
    while time.monotonic() < end:
        code = sandbox.wait(LOOK)
        transcript.catch_up()
        if code is not None:
            return ("crashed" if code else "passed"), ()
        if transcript.has_fatal_error():
            sandbox.wait(LOOK)  # for its traceback to be printed
            return "crashed", ()
        if waits := _hang(transcript, launch):
            if transcript.first_crash():  # the others wait for a rank that has died
                return "crashed", ()
            return "hung", waits
        if launch.plan.cut_steps and _is_endless(transcript):
            return "endless", ()
        if time.monotonic() > next_weighing:
            next_weighing = time.monotonic() + WEIGH_EVERY
            if _memory_in_use(sandbox.pid) > memory_limit:
                sandbox.refused.append(f"more than {size(memory_limit)} of memory")
                return "too large", ()
        show(_stage_text(transcript))
    return "timed out", ()


def is_meeting(waits: tuple[Wait, ...]) -> bool:
    """Whether every rank is still looking for the others."""
    return all(any(frame.function == "init_process_group" for frame in wait.frames) for wait in waits)


def _hang(transcript: Transcript, launch: SmokeLaunch) -> tuple[Wait, ...]:
    plan = launch.plan
    waits = transcript.hang(plan.ranks, PATIENCE[plan.device])
    if waits and is_meeting(waits):
        return transcript.hang(plan.ranks, MEETING_PATIENCE)
    return waits


def _is_endless(transcript: Transcript) -> bool:
    steps = transcript.lead().events["step"]
    if len(steps) < 2 or transcript.stage != "training":
        return False
    seconds = steps[-1]["time"] - steps[1]["time"]
    return any(len(steps) > many and seconds > long for many, long in ENDLESS)


def _memory_in_use(root: int) -> int:
    """Sum the memory of a process's descendants, without what they share."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(root).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                total += memory.rss - memory.shared
    return total


def _stage_text(transcript: Transcript) -> str:
    stage = transcript.stage
    if stage == "training":
        return f"step {transcript.lead().steps + 1}"
    return {"start": "imports", "end": "the rest of the script"}.get(stage, stage)


def _tail(path: Path) -> str:
    with open(path, "rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - OUTPUT_TAIL, 0))
        return file.read().decode(errors="replace")


def _exit_text(code: int | None) -> str:
    if code is not None and code < 0:
        return f"killed by signal {-code}"
    return f"exit code {code}"
