"""The driver's error reports in the kernel's log."""

import re
import time

from preflight.core.plugins import NotApplicable, Unavailable, probe
from preflight.core.text import MiB
from preflight.facts.gpus import Gpus, Xids

READ_ALL = 3  # syslog(2): the newest bytes, in one call, and the log is left as it is
_XID = re.compile(r"NVRM: Xid \((?:PCI:)?(?P<bus>\w{4}:\w\w:\w\w)[^)]*\): (?P<xid>\d{1,4})\b")
_NONFATAL = r"\bNonfatal\b"  # how NVLink 5's Xids mark an error that the link got over
_RECOVERED = r"recovery action changed from .* to 0x0\b"
_TIMESTAMP = r"\[ *(\d+\.\d+)\]"


@probe
def xids(gpus: Gpus) -> Xids:
    if not gpus.devices:
        raise NotApplicable("there is no NVIDIA GPU")
    import ctypes

    log = ctypes.create_string_buffer(MiB)
    if ctypes.CDLL(None).klogctl(READ_ALL, log, MiB - 1) < 0:
        raise Unavailable("the kernel's log is not readable")
    return parse_log(log.value.decode(errors="replace"), time.monotonic())


def parse_log(text: str, uptime: float) -> Xids:
    """Pick out the last Xid of each kind on each GPU, since the driver was loaded, but for those that are over."""
    since_loading = text.rpartition("NVRM: loading NVIDIA")[2]
    ages: dict[tuple[str, int], float | None] = {}
    for line in since_loading.splitlines():
        found = _XID.search(line)
        if not found or re.search(_NONFATAL, line):
            continue
        event = found["bus"].lower(), int(found["xid"])
        if re.search(_RECOVERED, line):
            ages.pop(event, None)
        else:
            ages[event] = _age(line, uptime)
    return Xids(tuple((bus, xid, age) for (bus, xid), age in ages.items()))


def _age(line: str, uptime: float) -> float | None:
    stamp = re.search(_TIMESTAMP, line)
    if not stamp:
        return None
    return max(uptime - float(stamp[1]), 0)
