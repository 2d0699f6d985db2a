"""What the ways to confine a command have in common."""

import os
import select

from .messages import SandboxPlan, StartOrder

TICK = 0.1  # seconds between looks at the scratch folder and at our parent
DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
GPU_DEVICES = ("nvidia", "dxg", "kfd", "dri")  # how their names begin


class WayRefused(OSError):
    """The sandbox refuses what would have worked outside it. `strerror` says what that is."""


def device_paths(gpus: bool) -> list[str]:
    """The devices that the command may use, and folders of them."""
    names = [name for name in os.listdir("/dev") if name in DEVICES or (gpus and name.startswith(GPU_DEVICES))]
    return [f"/dev/{name}" for name in names]


class Way:
    """A way to confine the command. Its methods are called in this order."""

    def __init__(self, plan: SandboxPlan) -> None:
        """Prepare, in the keeper."""
        self.plan = plan

    def build(self) -> dict[str, object]:
        """Build the sandbox, in the init, and return the fields of its `Protection`."""
        raise NotImplementedError

    def spawn(self, launch: StartOrder) -> int:
        """Start the command, and return its process id."""
        raise NotImplementedError

    def serve(self, wakeup: int) -> None:
        """Do what the running command needs of us, for a tick or until `wakeup` can be read."""
        select.select([wakeup], [], [], TICK)

    def is_full(self) -> bool:
        """Say whether the command has used up the memory that its files may take."""
        raise NotImplementedError

    def clean_up(self) -> None:
        """Leave nothing of the command behind, in the init."""
