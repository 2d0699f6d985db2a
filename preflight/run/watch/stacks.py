"""Where each rank of a running job stands: by py-spy where it may attach, and otherwise by the kernel's word."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Mapping

from preflight.core.plugins import Unavailable
from preflight.core.text import listing
from preflight.explain.blame import package_of
from preflight.report.layout import wrap
from preflight.system import proc
from preflight.system.child import run_child

SPY_TIMEOUT = 5.0  # seconds, for each rank
STATES = {"R": "running", "S": "asleep", "D": "waiting for a device or a file system", "T": "stopped"}
INSTALL = "For their Python lines next time: pip install py-spy"
REFUSED = "py-spy could not read them. It needs root or CAP_SYS_PTRACE, or kernel.yama.ptrace_scope at 0."


def describe_ranks(ranks: Mapping[int, str | None], env: Mapping[str, str], headline: str) -> str:
    """Write where these processes stand, given by pid with their ranks. Those at the same place share a row."""
    spy = shutil.which("py-spy", path=env.get("PATH"))
    by_place = defaultdict(list)
    any_read = False
    for pid, rank in ranks.items():
        place = _python_place(spy, pid) if spy else None
        any_read = any_read or bool(place)
        by_place[place or _kernel_place(pid)].append(f"rank {rank}" if rank else f"pid {pid}")

    lines = wrap(f"{headline}. It is left to run.", "preflight: ", "  ")
    for place, names in by_place.items():
        lines += wrap(f"{listing(names)}: {place}", "  ", "    ")
    if not any_read:
        lines += wrap(REFUSED if spy else INSTALL, "  ")
    return "\n" + "\n".join(lines) + "\n"


def _python_place(spy: str, pid: int) -> str | None:
    """Name the last line of the user's code in the main thread, and the innermost call below it."""
    argv = [spy, "dump", "--nonblocking", "--json", "--pid", str(pid)]  # without the first flag it pauses the process
    try:
        threads = json.loads(run_child(argv, timeout=SPY_TIMEOUT).stdout)
    except (Unavailable, ValueError):
        return None
    # Without pausing, py-spy can't tell the threads' ids. Python lists the oldest last.
    main = [thread for thread in threads if thread["thread_name"] == "MainThread"] or threads[-1:]
    if not main or not main[0]["frames"]:
        return None
    frames = main[0]["frames"]  # the innermost first
    own = [frame for frame in frames if package_of(frame["filename"]) is None][:1]
    if frames[0] not in own:
        own.append(frames[0])
    return ", in ".join(f"{each['name']} ({os.path.basename(each['filename'])}:{each['line']})" for each in own)


def _kernel_place(pid: int) -> str:
    status = proc.stat(pid)
    if not status:
        return "ended"
    state = STATES.get(status.state, "ended")
    function = (proc.read(pid, "wchan") or b"").decode(errors="replace")
    if function in ("", "0"):
        return state
    return f"{state}, in the kernel's {function}"
