"""The command line, as typed."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Command:
    """The user's line, split at the wrappers that stand before the launcher."""

    words: tuple[str, ...]  # all of it
    start: int = 0  # where the launcher's own words begin
    wrappers: tuple[str, ...] = ()  # such as "nohup" and "uv"
    elsewhere: str | None = None  # the wrapper that runs the job on another machine, such as "srun"
    python_prefix: str | None = None  # the environment that `uv run` or `conda run` names

    @property
    def inner(self) -> tuple[str, ...]:
        """The launcher and its arguments."""
        return self.words[self.start :]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Something that a reader met in the command or its files. The `launch` check reports it."""

    summary: str
    fix: str
    cause: str = ""
    certain: bool = True  # the real tool would refuse it
