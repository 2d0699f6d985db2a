"""The driver's error reports in the kernel's log."""

import re
import time

from preflight.core.plugins import NotApplicable, Unavailable, probe
from preflight.core.text import MiB
from preflight.facts.gpus import Gpus, Xids

READ_ALL = 3  # syslog(2): the newest bytes, in one call, and the log is left as it is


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
    since_loading = text.rpartition("NVRM: loading NVIDIA")[2]
    events = {}  # the last of each kind
    for line in since_loading.splitlines():
        if "NVRM: Xid" in line and (found := re.search(r"Xid \((?:PCI:)?(\w{4}:\w\w:\w\w)[^)]*\): (\d{1,4})\b", line)):
            stamp = re.search(r"\[ *(\d+\.\d+)\]", line)
            events[found[1].lower(), int(found[2])] = max(uptime - float(stamp[1]), 0) if stamp else None
    return Xids(tuple((bus, xid, age) for (bus, xid), age in events.items()))
