"""How a smoke run went."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Stage = str
"""One of "start", "arguments", "tokenizer", "model", "data", "resume", "training", "evaluation", "save" and "end"."""


class StackFrame(NamedTuple):
    path: str
    line: int
    function: str
    code: str
    owner: Literal["user", "library", "hook"]


class Repository(NamedTuple):
    """A model or data set that the job looked for, here or on the Hub."""

    kind: Literal["model", "data"]
    name: str
    revision: str | None = None
    subset: str | None = None
    files: str = ""  # of a data set
    in_a_folder: bool = False  # its name begins with a folder that the job could see, perhaps of its own making


class Batch(NamedTuple):
    """What reached the model. What was not seen is None."""

    rows: int
    length: int
    highest_id: int
    embedding_rows: int | None = None
    positions: int | None = None
    labels: int | None = None  # those that the loss sees
    ends: int = 0  # rows in which the end-of-text token follows a label
    ends_learnt: int = 0  # end-of-text tokens that are labels
    pads_with_end: bool = False
    row: tuple[tuple[bool, str], ...] = ()  # one row, decoded, in runs that the loss sees or doesn't

    @property
    def beyond_embedding(self) -> bool:
        return self.embedding_rows is not None and self.highest_id >= self.embedding_rows

    @property
    def beyond_positions(self) -> bool:
        return self.positions is not None and 0 < self.positions < self.length


@dataclass(frozen=True, kw_only=True)
class Crash:
    """The error that ended the job."""

    kinds: tuple[str, ...] = ()  # its class, and that one's bases. Empty where no Python raised it
    message: str = ""
    causes: tuple[str, ...] = ()  # the errors that led to it
    frames: tuple[StackFrame, ...] = ()  # the outermost first
    traceback: str = ""
    stage: Stage = "start"
    after_training: bool = False
    steps: int = 0  # that its process had taken
    rank: int | None = None
    batch: Batch | None = None  # the one that the model was working on
    wanted: Repository | None = None

    @property
    def error(self) -> str:
        """The error as Python prints it."""
        if self.kinds[:1] == ("SystemExit",):
            return f"exit code {self.message}" if self.message.isdigit() else self.message
        return ": ".join(part for part in (*self.kinds[:1], self.message) if part)


class Wait(NamedTuple):
    """Where a rank stands in a hang."""

    rank: int
    frames: tuple[StackFrame, ...] = ()  # empty if it has ended


class Update(NamedTuple):
    """What one optimizer step did."""

    rate: float
    peak_rate: float
    changed: bool
    has_gradients: bool
    has_signal: bool  # some gradient is not zero


@dataclass(frozen=True, kw_only=True)
class Learning:
    """What tells whether the job learns anything."""

    batches: tuple[Batch, ...] = ()  # those that it trained on, of all ranks
    losses: tuple[float, ...] = ()  # of one rank, in order
    updates: tuple[Update, ...] = ()
    has_optimizer: bool = False
    generates: bool = False  # it trains on its own text, which a smoke run keeps too short to tell apart
    tokenised: tuple[tuple[int, int], ...] = ()  # of the first rows: the tokens that are kept, and those that are lost
    loader_lengths: Mapping[int, int] = field(default_factory=dict)  # of a hand-written loop, by rank


class Schedule(NamedTuple):
    """When the real job would do what, where a trainer told us."""

    steps: int
    exact: bool
    due: Mapping[Stage, int]  # the step of the first evaluation and save; 0 for the end of the first epoch


class Diagnosis(NamedTuple):
    """What `explain` makes of a crash."""

    cause: str = "unknown"
    summary: str = ""
    fix: str = ""
    issue: str | None = None


@dataclass(frozen=True, kw_only=True)
class Smoke:
    """Not applicable without --smoke, and unavailable where the job could not be started."""

    outcome: Literal["passed", "crashed", "hung", "unfinished"]
    ranks: int = 1
    device: str = "cpu"
    stages: tuple[Stage, ...] = ()  # those that went well, in order
    stage: Stage = "start"  # the last one
    steps: int = 0
    schedule: Schedule | None = None
    crash: Crash | None = None
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    waits: tuple[Wait, ...] = ()
    doubt: str = ""  # why the crash or the hang may be our doing, or why the run is unfinished
    remedy: str = ""  # what would settle that
    learning: Learning = Learning()
    changes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # ours, by kind, as in "miniature" or "rows"
    not_tried: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    output: str = ""  # the end of it
    folder: str = ""  # where the job starts
