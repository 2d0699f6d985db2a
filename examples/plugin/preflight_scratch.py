"""A site's own check: is the shared scratch file system mounted? Install it beside preflight with `pip install .`."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from preflight import Environ, Finding, NotApplicable, check, failed, passed, probe


@dataclass(frozen=True)
class Scratch:
    path: str
    mounted: bool


@probe
def scratch(environ: Environ) -> Scratch:
    """A probe reads and doesn't judge. If the file system hangs, preflight leaves it behind and reports `unknown`."""
    if not (path := environ.variables.get("SCRATCH_MOUNT")):
        raise NotApplicable("SCRATCH_MOUNT is not set")
    return Scratch(path, os.path.ismount(path))


@check("scratch")
def scratch_is_mounted(scratch: Scratch) -> Iterator[Finding]:
    """The shared scratch file system is mounted."""
    if scratch.mounted:
        yield passed(f"{scratch.path} is mounted")
    else:
        yield failed(
            f"{scratch.path} is not mounted",
            cause="Checkpoints would fill this node's own disk, where no other node can read them.",
            fix=f"Use another node, or have an admin run:\n  mount {shlex.quote(scratch.path)}",
            fault="node",
        )
