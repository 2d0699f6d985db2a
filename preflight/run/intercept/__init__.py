"""`preflight run --intercept`: runs a script so that each launcher that it calls is checked first.

Every launcher is a Python program. So the script gets a `sitecustomize` on its PYTHONPATH, which sees each call
however the shell made it, and no shell is parsed. `bash_env.sh` puts it there only while the script isn't looking.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from preflight.job.frameworks import training_commands
from preflight.job.launchers import launch_commands
from preflight.run.watch.forwarding import SignalForwarder, detector_for
from preflight.run.watch.signals import SignalQueue, end_as
from preflight.system.files import read_if_possible

HERE = Path(__file__).resolve().parent
PYTHONS = ("python", "python3", *(f"python3.{minor}" for minor in range(8, 16)))
READS_PYTHONPATH = re.compile(r"\$\{?PYTHONPATH\b")
LONGEST_SHEBANG = 127
LINGER = 1.0  # seconds for a call that the script's last line put in the background
NONE_SEEN = (
    "preflight: no launcher call was seen, so nothing was checked.\n"
    "To check one, put `preflight run --` before it in the script.\n"
)


def intercept(argv: Sequence[str], env: Mapping[str, str], forward: Sequence[str]) -> int:
    """Run `argv` and end as it does. `forward` holds the options for each inner `preflight run`."""
    queue = SignalQueue()
    with tempfile.TemporaryDirectory(prefix="preflight-", ignore_cleanup_errors=True) as folder:
        code = _run(argv, with_hook(argv, env, folder, forward=forward), queue)
        seen = _appears(Path(folder, "seen"), timeout=LINGER if code == 0 else 0)
    if not seen:
        with contextlib.suppress(OSError):
            os.write(2, NONE_SEEN.encode())
    return end_as(code)


def with_hook(
    argv: Sequence[str], env: Mapping[str, str], folder: str, *, forward: Sequence[str] = (), stand_ins: str = ""
) -> dict[str, str]:
    """Give the variables under which a script meets the hook. With `stand_ins`, a folder, nothing is launched."""
    commands = commands_to_check()
    _write_shims(Path(folder, "bin"), [name for name in commands if "." not in name])
    return {**env, **_variables(env, folder, commands, forward, stand_ins), **_pythonpath(argv, env)}


def _appears(path: Path, timeout: float) -> bool:
    until = time.monotonic() + timeout
    while not path.exists():
        if time.monotonic() >= until:
            return False
        time.sleep(0.02)
    return True


def commands_to_check() -> dict[str, list[str]]:
    """List the console scripts and modules to check, each with the subcommands that launch; none stands for any."""
    return {**training_commands(), **launch_commands(), "preflight": []}


def _variables(
    env: Mapping[str, str], folder: str, commands: Mapping[str, list[str]], forward: Sequence[str], stand_ins: str
) -> dict[str, str]:
    """Give the variables that the hook and `bash_env.sh` read."""
    state = {
        "python": sys.executable,
        "path": ":".join(map(os.path.abspath, sys.path)),
        "options": [*forward, "--no-intercept"],  # a variable or a settings file may have turned it on
        "commands": commands,
        "stand_ins": stand_ins,
    }
    return {
        "_PREFLIGHT_HOOK": json.dumps(state),
        "_PREFLIGHT_FOLDER": folder,
        "_PREFLIGHT_BASH_ENV": env.get("BASH_ENV", ""),
        "BASH_ENV": str(HERE / "bash_env.sh"),
        "_PREFLIGHT_NAMES": " ".join(["python", *commands]),
    }


def _pythonpath(argv: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """Put the hook on PYTHONPATH, for a shell that doesn't read `bash_env.sh`, unless the script would see it there."""
    files = [read_if_possible(Path(shutil.which(argument) or argument)) for argument in argv]
    if any(_reads_pythonpath(text) for text in [*argv, *files]):
        return {}
    if env.get("PYTHONPATH"):
        return {"PYTHONPATH": f"{HERE}/hook:{env['PYTHONPATH']}"}
    if "PYTHONPATH" in env:  # it is empty, and would be given back as unset
        return {}
    return {"PYTHONPATH": f"{HERE}/hook/."}


def _reads_pythonpath(script: str) -> bool:
    """Whether a shell script uses the variable for more than to extend it."""
    return any(READS_PYTHONPATH.search(line) and "PYTHONPATH=" not in line for line in script.splitlines())


def _write_shims(folder: Path, names: Sequence[str]) -> None:
    line = os.fsencode(f"#!/bin/sh {HERE / 'shim.sh'}\n")
    folder.mkdir(parents=True)
    if len(line) > LONGEST_SHEBANG:
        return
    for name in (*names, *PYTHONS):
        (folder / name).write_bytes(line)
        (folder / name).chmod(0o700)


def _run(argv: Sequence[str], env: Mapping[str, str], queue: SignalQueue) -> int:
    detector = detector_for(argv, env)
    # env(1) gives a script with no #! line to sh, and has the usual codes for one that can't be run.
    through_env = ["/usr/bin/env", "--", *argv]
    script = subprocess.Popen(through_env, env=env, close_fds=False, preexec_fn=queue.restore_for_job)
    script.returncode = SignalForwarder(script.pid, queue, detector).wait()
    return script.returncode
