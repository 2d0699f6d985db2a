"""What the training script is seen to do. It is read with `ast`, with the job's flags filled in, and never run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from preflight.core.edits import Spelling
from preflight.facts.command import Problem
from preflight.facts.declarations import Handover, ImportedName
from preflight.facts.inputs import Inputs
from preflight.facts.training import Setting


class Import(NamedTuple):
    """A module that the script imports outside any `try`, and that the job's Python lacks."""

    module: str  # the top-level name
    where: str  # as in "train.py:3"
    certain: bool  # the line is surely reached, and nothing may have extended the search path


class Save(NamedTuple):
    """A call that asks for the model's weights."""

    call: str  # as in "state_dict", "save_pretrained", "Trainer.save_model" or "Accelerator.save_state"
    where: str
    certain: bool  # the line is surely reached
    guard: str | None = None  # where the condition stands that lets only some ranks reach it
    state_dict_type: Literal["full", "sharded"] | None = None  # what the script has set for FSDP 1 by then
    offloaded: bool = False  # the script has set offload_to_cpu by then

    @property
    def bare(self) -> bool:
        """Whether, under FSDP 1, every rank builds the whole model on its GPU."""
        whole = self.state_dict_type != "sharded" and not self.offloaded
        return self.call in ("state_dict", "save_pretrained") and self.guard is None and whole


class Tracker(NamedTuple):
    """An experiment tracker that the script starts itself, beside those of the Trainer's `report_to`."""

    name: str  # as `report_to` spells it: "wandb", "mlflow", "comet_ml", "all"...
    where: str
    certain: bool
    mode: str | None = None  # wandb.init's, or WANDB_MODE as the script sets it; "unknown" where it is computed
    has_key: bool = False  # the script logs in with a key of its own


class Pretrained(NamedTuple):
    """A call of from_pretrained, for a model or a tokenizer, that is surely reached with this name."""

    name: str
    tokenizer: bool = False
    keywords: frozenset[str] = frozenset()  # those that may be set; "**" where not all were seen


class Parser(NamedTuple):
    """An argparse parser that exits on a flag which it doesn't declare."""

    flags: frozenset[str]  # all that it declares, as in "--local_rank"
    where: str  # the call of parse_args
    certain: bool
    abbreviations: bool = True
    partial: bool = False  # a library's flags were not seen, so of those only --local_rank is listed
    generated: bool = False  # from dataclasses, by HfArgumentParser
    takes_positionals: bool = True


class Script(NamedTuple):
    """Not applicable where a framework runs the job; unavailable where the script can't be found or parsed."""

    path: Path
    files: tuple[Path, ...] = ()  # all that was read
    unread: tuple[str, ...] = ()  # why some of the user's code was not followed
    imports: frozenset[str] = frozenset()  # the top-level libraries that it may import
    missing: tuple[Import, ...] = ()
    declared: frozenset[str] = frozenset()  # its own options, by name_like_this
    changed: frozenset[str] = frozenset()  # the options that it may set anew after parsing them
    parser: Parser | None = None  # None where unknown flags are let through, or not all flags were seen
    config: Mapping[str, Setting] = {}  # what Hydra and its like give it, by last name
    problems: tuple[Problem, ...] = ()  # what those would refuse
    handovers: tuple[Handover, ...] = ()  # what surely reaches a class of transformers, TRL or PEFT
    imported: tuple[ImportedName, ...] = ()  # from those libraries
    may_shadow_libraries: bool = False  # it may put another copy of one first on sys.path
    trainer_without_eval_data: str | None = None  # where the Trainer is made, if it surely gets no eval_dataset
    opens_config: bool = False  # it is seen to read the file of `Arguments`
    trainer: str | None = None  # the class that runs the job, as in "transformers.Trainer" or "trl.SFTTrainer"
    uses_accelerate: bool = False  # by itself or through a Trainer
    arguments: Mapping[str, Setting] = {}  # what the Trainer gets, under its names
    arguments_complete: bool = False  # what is not in `arguments` keeps the library's default
    argument_spelling: Spelling | None = None  # the pattern for adding one
    values: Mapping[str, Setting] = {}  # by field of `Training`
    model_changer: str | None = None  # where code that was not followed gets the model before it trains
    deepspeed: Setting | None = None  # the config that it hands to deepspeed.initialize
    reassigned: frozenset[str] = frozenset()  # the attributes that it sets over an earlier value, or a default
    zero_is_seen: bool = False  # ZeRO's section of that is certain, even where the rest is a guess
    edits_deepspeed: bool = False  # it may change DeepSpeed's config after that was loaded
    written_files: frozenset[str] = frozenset()  # the base names of those that it is seen to write
    backend: str | None = None  # "gloo" or "nccl", where every process group is seen to use that one
    distributed: bool | None = None  # False where it is seen never to make a process group
    gloo_group: bool = False  # it may make a gloo group, perhaps beside NCCL's
    global_device: str | None = None  # where it takes the rank among all nodes for the number of a GPU
    fixed_device: str | None = None  # where it wraps the model in DDP, having picked the same GPU on every rank
    fixed_device_map: str | None = None  # where it loads the model onto the same GPU on every rank
    models_prepared_together: str | None = None  # where one call of accelerate's prepare() gets several
    adapted_twice: str | None = None  # where a trainer gets both a PEFT model and a peft_config
    early_evaluation: str | None = None  # where the Trainer evaluates before it has trained
    applies_liger: bool = False  # it surely has Liger patch a whole model
    trainer_methods: Mapping[str, str] = {}  # those of its own subclass of a stock Trainer, each with its parameters
    workarounds: frozenset[str] = frozenset()  # those of the known issues' that its code holds
    own_optimizer: str | None = None  # where it hands deepspeed.initialize an optimizer that is not DeepSpeed's
    stock_model: bool = False  # one of transformers' Auto classes builds the model, and none is registered
    early_load: bool = False  # the model loads before TrainingArguments or an Accelerator is made
    tunes_ddp: bool = False  # its code speaks of reentrant checkpointing, unused parameters or a static graph
    cpu_only: bool = False  # it is seen to use no GPU
    environment: Mapping[str, str | None] = {}  # what it may set; None for a computed value
    sets_any_variable: bool = False  # it also sets variables whose names were not seen, as load_dotenv() does
    changes_folder: bool = False  # it may call os.chdir, so a relative path may mean another file
    inputs: Inputs = Inputs()
    pretrained: tuple[Pretrained, ...] = ()
    saves: tuple[Save, ...] = ()
    trackers: tuple[Tracker, ...] = ()
