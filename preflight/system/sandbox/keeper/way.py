"""What the ways to confine a command have in common."""

import select

from .messages import Launch, Plan

TICK = 0.1  # seconds between looks at the scratch folder and at our parent


class Way:
    """A way to confine the command. Its methods are called in this order."""

    def __init__(self, plan: Plan) -> None:
        """Prepare, in the keeper."""
        self.plan = plan

    def build(self) -> dict[str, object]:
        """Build the sandbox, in the init, and return the fields of its `Protection`."""
        raise NotImplementedError

    def spawn(self, launch: Launch) -> int:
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
