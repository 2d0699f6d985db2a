"""What a job reads besides its model's weights: its data, its tokenizer and the checkpoint that it resumes from.

`DataPlan`, `TokenizerUse` and `Resume` are what the script or the framework asks for. The rest is what is on disk.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from preflight.facts.command import Problem
from preflight.facts.model import Damage


class Columns(NamedTuple):
    """The columns that something reads from each row."""

    reader: str  # as in "SFTTrainer" or "train.py:20"
    choices: tuple[tuple[str, ...], ...]  # any one of these sets will do; the first is the usual one
    certain: bool = True
    in_every_row: bool = False  # a row without a value stops it too
    argument: str = ""  # the Trainer's argument that names the first choice's column
    advice: str = ""  # how else to name other columns

    def is_met_by(self, present: Collection[str]) -> bool:
        return any(all(column in present for column in choice) for choice in self.choices)


class DataSource(NamedTuple):
    """One file, pattern or folder that the job loads.

    The loader is a builder of `datasets` ("json", "csv", "parquet", "text"), "suffix" for the builder that a file's
    ending implies, "repository" for load_dataset(FOLDER), Python's "json.load" or "json.loads" of each line, or
    "other" where only the file's presence can be judged.
    """

    name: str
    loader: str
    certain: bool = True  # the job surely loads it, as it is now
    may_be_absent: bool = False  # the job may make it first, or do without it
    split: str = "train"  # of a repository
    delimiter: str = ","
    columns: tuple[Columns, ...] = ()
    templated: bool = False  # rows of chat go through the tokenizer's template
    columns_from: str = ""  # the first name of its load, from whose first file `datasets` takes the columns of all
    streams: bool = False


class DataPlan(NamedTuple):
    """Not applicable where the job is not seen to load local data."""

    sources: tuple[DataSource, ...] = ()
    problems: tuple[Problem, ...] = ()  # of a framework's register of data sets
    made: tuple[str, ...] = ()  # the files that the script may write before it loads them


class TokenizerUse(NamedTuple):
    """What the job asks of a tokenizer, and is not seen to provide for by itself."""

    name: str
    certain: bool = True
    pads: Problem | None = None  # what goes wrong without a pad token
    applies_template: str = ""  # where the script calls apply_chat_template
    keeps_template: bool = True  # the job sets no chat template of its own
    keeps_embedding: bool = True  # nor another size of the embedding, or of the table of positions
    added: tuple[str, ...] = ()  # the tokens that the script adds
    fallback_pad_token: str = ""  # one that it adds under a condition, which is taken to be that there is none
    masks: Problem | None = None  # what goes wrong without a mask token
    classifies: str = ""  # where a classifier is loaded, if nothing is seen to give its config a pad token
    limit: int | None = None  # on the tokens of a row
    fills_limit: bool = False  # rows are padded or packed to that
    keeps_long_rows: bool = True


class Resume(NamedTuple):
    """Not applicable where the job is not seen to resume."""

    path: str
    certain: bool = True
    newest: bool = False  # `path` holds checkpoints, and the job takes the newest
    optional: bool = False  # where there is none, it starts afresh
    sets_rank: bool = True  # the job's LoRA rank counts; that of an adapter which it loads would overrule it
    by_accelerate: bool = False  # the script calls load_state, not a Trainer


class Inputs(NamedTuple):
    data: DataPlan = DataPlan()
    tokenizer: TokenizerUse | None = None
    resume: Resume | None = None
    uses_peft: bool = False  # PEFT looks for the LoRA targets in the model as it was loaded
    targets_are_text: bool = False  # they are one string, which PEFT takes for a pattern of whole paths


class Sample(NamedTuple):
    """The part of one data file that was read."""

    path: Path
    columns: tuple[str, ...] | None = None  # None where they were not seen
    rows: Sequence[tuple[str, Mapping[str, Any]]] = ()  # each with its place, as in "line 3"
    whole: bool = False
    fault: Damage | None = None
    advice: str = ""  # how to mend the fault
    may_have_more: bool = False  # columns, in rows that were not read


class Data(NamedTuple):
    samples: tuple[tuple[DataSource, Sample], ...]
    unopened: int = 0  # files past the limit on their number

    def leader_of(self, source: DataSource) -> Sample | None:
        """Find the file from which the loader takes a source's columns. None where that was not read."""
        wanted = (source.columns_from or source.name, source.loader, source.split, source.delimiter)
        for other, sample in self.samples:
            if (other.name, other.loader, other.split, other.delimiter) == wanted:
                return sample
        return None


class Tokenizer(NamedTuple):
    """What a tokenizer's files say. None is what they leave open."""

    has_pad_token: bool | None = None
    has_mask_token: bool | None = None
    has_template: bool | None = None
    size: int = 0  # at least this many ids, added tokens included
    in_use: tuple[int, str] = (0, "")  # the highest id that text or padding may yield, and its token if that is known
    new: tuple[str, ...] = ()  # those of `TokenizerUse.added` that it lacks


class ModuleNames(NamedTuple):
    """The names of the model's modules, each without its parents'."""

    weighted: frozenset[str]  # those that hold a weight
    every: frozenset[str]
    blocks: frozenset[str] = frozenset()  # those that only hold several other modules


class Checkpoint(NamedTuple):
    """One that the Trainer wrote, or accelerate's save_state."""

    path: Path
    damage: tuple[Damage, ...] = ()  # of what any job loads
    rng_damage: tuple[Damage, ...] = ()  # of the random states, of which each rank loads its own
    weights: str = ""  # "model" or "adapter", where they are there in the plain form
    in_one_file: bool = False  # those of a model
    lacks_adapter: bool = False  # the model's tensors were seen, and none is an adapter's
    is_export: bool = False  # it has such weights, and neither a checkpoint's name nor any state of a training run
    plain_damage: tuple[Damage, ...] = ()  # of what a job loads without FSDP or DeepSpeed
    has_optimizer: bool = False  # in a form other than DeepSpeed's
    fsdp: str = ""  # "full" or "sharded"
    fsdp_damage: tuple[Damage, ...] = ()
    deepspeed: bool = False
    deepspeed_damage: tuple[Damage, ...] = ()
    scheduler_damage: tuple[Damage, ...] = ()  # of scheduler.pt, which may be missing
    zero_ranks: int = 0  # how many ranks left their part of ZeRO's state
    zero_gaps: tuple[int, ...] = ()  # the ranks that are seen to have run, and left none
    zero_overwritten: int = 0  # how many ranks saved last, where they left the files of an earlier run's further ranks
    zero3: bool = False
    hidden_size: int | None = None
    lora_rank: int | None = None


class Checkpoints(NamedTuple):
    chosen: Checkpoint | None  # None where the job looks for the newest, and there is none
    others: tuple[Checkpoint, ...] = ()  # those near it, the newest first
