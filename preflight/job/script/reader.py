"""What the reader knows of Python's own functions, of ranks, and of the libraries that wrap a model."""

import copy
import os
from pathlib import Path
from typing import Any

from preflight.core.redaction import secrets_in
from preflight.facts.job import Job
from preflight.facts.training import Arguments
from preflight.job import vocabulary
from preflight.job.script import values
from preflight.job.script.expressions import lookup, spread
from preflight.job.script.flow import Call, joined
from preflight.job.script.imports import Imports
from preflight.job.script.modules import FAMILIAR, MODELLED, Modules
from preflight.job.script.parsers import Parsers, is_arguments
from preflight.job.script.values import ABSENT, MORE, UNKNOWN, Function, Method, Thing, each, either, fold, ranked

PURE: dict[str, Any] = {
    **{f"builtins.{kind.__name__}": kind for kind in (int, float, str, len, min, max)},
    **{f"os.path.{name}": getattr(os.path, name) for name in ("join", "dirname", "basename")},
}
TEXT_METHODS = ("lower", "upper", "strip", "rstrip", "startswith", "endswith", "split")
TYPES = {f"builtins.{kind.__name__}": kind for kind in (bool, int, float, str, list, tuple, dict)}
# These give back their first argument, or something that stands for it.
SAME = ("pathlib.Path", "os.path.abspath", "os.path.realpath", "os.fspath", "torch.compile", "typing.cast")
WRAPPERS = (
    "get_peft_model prepare_model_for_kbit_training prepare_model_for_int8_training inject_adapter_in_model "
    "FullyShardedDataParallel fully_shard DistributedDataParallel unwrap_model prepare_model"
)
SELF_METHODS = ("to", "cuda", "cpu", "half", "bfloat16", "float", "train", "eval", "requires_grad_", "to_empty")
RANKS = ("global_rank", "process_index", "get_rank", "RANK")
LOCAL_RANKS = ("local_rank", "local_process_index", "get_local_rank", "LOCAL_RANK")
FIRST = ("is_main_process", "is_world_process_zero", "is_global_zero")
LOCALLY_FIRST = ("is_local_main_process", "is_local_process_zero", "should_save")
SET_BY_LAUNCHERS = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "OMP_NUM_THREADS")
EXTENDS_PATH = ("sys.path.", "site.", "os.system", "subprocess.", "pip.", "runpy.", "builtins.exec")
CHANGES_PATH = ("rootutils", "pyrootutils")
DEVICES = "CUDA_VISIBLE_DEVICES"
CALLS_ITS_ARGUMENT = ("builtins.map", "builtins.filter")


class Reader(Imports):
    def __init__(
        self, job: Job, arguments: Arguments, modules: Modules, cwd: Path, until: float, gpus: int | None
    ) -> None:
        super().__init__(modules, cwd, until)
        self.arguments = arguments
        self.gpus = gpus
        self.workers: dict[Call, list[Call]] = {}  # each call that starts processes, and the calls made in them
        self.assigned: set[str] = set()  # the names of the libraries' objects in which it sets something
        self.may_install = False  # it runs pip
        self.calls_before_training: int | None = None  # None until a Trainer has surely started
        self.switches: dict[str, Any] = {}  # the options of vocabulary.SAVING_SWITCHES that it looks at
        self.sets_checkpointing: str | None = None  # where it turns that on by an attribute of a module
        # On several nodes the other rank is one of the second node, where it differs from its local rank.
        self.far_rank = (
            job.nproc_per_node + (job.nproc_per_node > 1) if job.min_nodes > 1 and job.nproc_per_node else None
        )
        self.rank = ranked(0, self.far_rank or 1) if job.distributed else UNKNOWN
        self.local_rank = ranked(0, 1) if job.distributed and job.nproc_per_node != 1 else UNKNOWN
        injected = self.local_rank if job.program.injected else None
        self.environ: dict[Any, Any] = {**job.env, **dict.fromkeys(SET_BY_LAUNCHERS, UNKNOWN)}
        if job.spawned_at:  # no launcher sets these
            self.environ |= {"RANK": UNKNOWN, "LOCAL_RANK": UNKNOWN}
        else:
            self.environ |= {"RANK": fold(str, self.rank), "LOCAL_RANK": fold(str, self.local_rank)}
            self.environ |= {"WORLD_SIZE": str(job.world_size)} if job.distributed and job.world_size else {}
        self.environ |= {MORE: None} if not job.launcher.variables_are_known else {}
        # The script must not get to build an address that we ask, or a name that we show, out of a secret.
        self.environ |= {name: Thing("?") for name, value in job.env.items() if secrets_in({name: value})}
        self.inherited = dict(self.environ)
        self.argv = [job.program.script, *[f"{job.program.injected}=0"][: injected is not None], *job.program.arguments]
        self.parsers = Parsers(self, arguments, injected, self.argv)
        self.library("os").attrs["environ"] = self.environ
        self.library("sys").attrs["argv"] = list(self.argv)
        self.library("typing").attrs["TYPE_CHECKING"] = False

    def attribute(self, owner: Any, name: str) -> Any:
        found = super().attribute(owner, name)
        if name in vocabulary.SAVING_SWITCHES:
            self.switches[name] = found
        return found

    def store(self, owner: Any, key: Any, value: Any) -> None:
        self.assigned |= {option.name for option in values.options(owner) if isinstance(option, Thing)}
        super().store(owner, key, value)

    def device_count(self) -> Any:
        """What torch.cuda.device_count() gives."""
        same_devices = self.environ.get(DEVICES) is self.inherited.get(DEVICES)
        return self.gpus if self.gpus and same_devices else UNKNOWN

    def note_attribute(self, owner: Any, name: str, value: Any, where: str) -> None:
        if name != "gradient_checkpointing" or values.truth(value) is False:
            return
        if not any(_is_settings(option) for option in values.options(owner)):
            self.sets_checkpointing = where

    def library_attribute(self, thing: Thing, name: str) -> Any:
        stranger = name == "local_rank" and thing.library not in MODELLED  # a flag of that name may stay -1 everywhere
        if (name in RANKS or name in LOCAL_RANKS) and not stranger:
            return self.rank if name in RANKS else self.local_rank
        if name in FIRST or name in LOCALLY_FIRST:
            return fold(lambda rank: rank == 0, self.rank if name in FIRST else self.local_rank)
        if name == "__dict__":
            return thing.attrs if thing.name in ("object()", "argparse.Namespace()") else UNKNOWN
        if name in ("module", "model_wrapped") and thing.made:
            return thing.attrs.get("model", thing)
        if (
            MORE not in thing.attrs
            and thing.made
            and (default := _default(thing, name, self.modules.version("trl"))) is not ABSENT
        ):
            return default
        if thing.name == "sys" and name in ("path", "meta_path", "modules"):
            self.path_extended = True
        return Thing(f"{thing.name[:200]}.{name}", {}, thing)

    def flags_for(self, command: Function) -> dict[str, Any]:
        """click and typer pass a flag to the parameter of its name, but a callback may change it on the way."""
        if not any(mark.startswith(("click.", "typer.")) for mark in command.marks):
            return {}
        names = {arg.arg for arg in command.node.args.args} & self.arguments.flags.keys()
        flags = {name: self.arguments.flags[name] for name in names}
        return {name: either(values.tagged(flag.value, flag), UNKNOWN) for name, flag in flags.items()}

    def call_library(self, target: Thing, args: list[Any], keywords: dict[Any, Any], where: str) -> Any:
        recorded = target.name in CALLS_ITS_ARGUMENT or target.last in ("write_text", "write_bytes")
        if (target.library == "builtins" or target.name in PURE) and not recorded:
            result = self._builtin(target, args, keywords)
            if result is not ABSENT:
                return result
        made = target.owner if target.last == "__init__" and isinstance(target.owner, Thing) else None
        call = Call(Thing(made.name[:-2]) if made else target, args, keywords, where, self.reach)
        call.result = made or Thing(f"{target.name}()", owner=target.owner)
        call.result.attrs |= keywords
        call.result.made |= call.name[:1].isupper() or call.name == "from_pretrained"
        self.calls.append(call)
        self._expose(call)
        for handler in (self.parsers.handle, self._wrapper, self._trl, self._start_processes, self._standard):
            if (result := handler(call)) is not ABSENT:
                call.result = result
                return result
        for argument in (*args, *keywords.values()):  # a library may call the functions that it is given
            if isinstance(argument, Function | Method):
                self.call_back(argument)
        return call.result

    def _builtin(self, target: Thing, args: list[Any], keywords: dict[Any, Any]) -> Any:
        name, first = target.last, args[0] if args else ABSENT
        if name in ("str", "int") and isinstance(first, values.Text | values.Number):
            return values.tagged(fold(PURE[target.name], first), first.origin)
        if target.name in PURE:
            return UNKNOWN if keywords else fold(PURE[target.name], *args)
        if ".method." in target.name:
            return self._method(target.owner, name, args, keywords)
        match name, args:
            case "bool", [value]:
                return each(lambda option: UNKNOWN if values.truth(option) is None else values.truth(option), value)
            case "dict", _:
                return (spread(first) if args else {}) | keywords
            case "getattr", [owner, key, *default]:
                return each(lambda owner, key: self._getattr(owner, key, default), owner, key)
            case "hasattr", [Thing() as owner, str(key)] if key in owner.attrs and MORE not in owner.attrs:
                return UNKNOWN if ABSENT in values.options(owner.attrs[key]) else True
            case "setattr", [owner, key, value]:
                self.store(owner, key, value)
            case "vars", [owner]:
                return self.attribute(owner, "__dict__")
            case "isinstance", [value, Thing() as kind] if kind.name in TYPES:
                return fold(lambda known: isinstance(known, TYPES[kind.name]), value)
            case "isinstance", [str(), Thing() as kind] if kind.library == "io":
                return False
        return ABSENT if name in ("exit", "quit", "exec", "open") else UNKNOWN

    def _getattr(self, owner: Any, key: Any, default: list[Any]) -> Any:
        if not isinstance(key, str):
            return UNKNOWN
        found = self.attribute(owner, key.removeprefix("torch."))
        unset = isinstance(found, Thing) and found.owner is owner and not found.made
        return either(default[0], UNKNOWN) if default and unset else found

    def _method(self, owner: Any, name: str, args: list[Any], keywords: dict[Any, Any]) -> Any:
        if isinstance(owner, str):
            return fold(getattr(str, name), owner, *args) if name in TEXT_METHODS and not keywords else UNKNOWN
        if name == "copy":
            return copy.copy(owner)
        if isinstance(owner, list):
            owner += [] if name in ("index", "count") else [*args[-1:], MORE]
        elif name in ("get", "pop", "setdefault") and args:
            found = each(lambda key: lookup(owner, key, args[1] if args[1:] else None), args[0])
            if name != "get":
                self.store(owner, args[0], ABSENT if name == "pop" else found)
            return found
        elif name in ("update", "clear"):
            for key, value in ((spread(args[0]) if args else {} if keywords else {MORE: MORE}) | keywords).items():
                self.store(owner, key, value)
        return UNKNOWN

    def _wrapper(self, call: Call) -> Any:
        """A model stays the same thing through all that wraps it, so that we can tell which one is sharded."""
        owner = call.target.owner
        if call.name in WRAPPERS.split() or (
            call.library == "peft" and "Auto" not in call.target.name and call.name == "from_pretrained"
        ):
            return call.get("model module", 0, UNKNOWN)
        if call.name == "prepare" and call.args:
            return tuple(call.args) if call.args[1:] else call.args[0]
        if call.target.name == "deepspeed.initialize":
            return call.get("model", 1, UNKNOWN), UNKNOWN, UNKNOWN, UNKNOWN
        if call.name.endswith("Trainer"):
            call.result.attrs |= {"model": call.get("model", 0), "args": call.get("args", 1)}
        elif call.name == "train" and isinstance(owner, Thing) and owner.last.endswith("Trainer"):
            self._train(owner)
            return UNKNOWN
        elif call.name in SELF_METHODS and isinstance(owner, Thing) and owner.made:
            return owner
        return ABSENT

    def _trl(self, call: Call) -> Any:
        """TRL's helpers that turn its ModelConfig into PEFT's and bitsandbytes' configs."""
        settings = call.args[0] if call.library == "trl" and call.args else UNKNOWN

        def made(name: str, on: Any, **keys: str) -> Any:
            keywords = {key: self.attribute(settings, field) for key, field in keys.items()}
            config = None if values.truth(on) is False else self.call(Thing(name), [], keywords, call.where)
            return joined(on, config, None)

        if call.name == "get_peft_config":
            on = self.attribute(settings, "use_peft")
            return made("peft.LoraConfig", on, r="lora_r", target_modules="lora_target_modules")
        if call.name == "get_quantization_config":
            bits = {name: name for name in ("load_in_4bit", "load_in_8bit")}
            on = fold(lambda *each: any(each), *(self.attribute(settings, name) for name in bits))
            return made("transformers.BitsAndBytesConfig", on, bnb_4bit_use_double_quant="use_bnb_nested_quant", **bits)
        return {"": self.local_rank} if call.name == "get_kbit_device_map" else ABSENT

    def _train(self, trainer: Thing) -> None:
        """The Trainer calls its own overridden methods and its callbacks."""
        if self.reach.certain and self.calls_before_training is None:
            self.calls_before_training = len(self.calls)
        known = {name: trainer.attrs[name] for name in ("model", "args") if name in trainer.attrs}
        callbacks = trainer.attrs.get("callbacks")
        added = [arg for call in self.calls if call.name == "add_callback" for arg in call.args]
        for thing in (trainer, *(callbacks if isinstance(callbacks, list) else ()), *added):
            thing = self.instance(thing, [], {}, "") if isinstance(thing, values.Class) else thing
            for name in thing.cls.members if isinstance(thing, Thing) and thing.cls else ():
                hook = name.startswith("on_") or name in ("compute_loss", "training_step", "_save_checkpoint")
                if hook and isinstance(method := self.attribute(thing, name), Method):
                    self.call_back(method, known)

    def _start_processes(self, call: Call) -> Any:
        """Follow the function that new processes run, with the arguments that they get."""
        if call.name in ("spawn", "start_processes") and call.target.name.startswith("torch.multiprocessing."):
            function, first, rest = call.get("fn", 0), [self.local_rank], call.get("args", 1, ())
        elif call.name == "notebook_launcher":
            function, first, rest = call.get("function", 0), [], call.get("args", 1, ())
        elif call.name == "Process" and call.library in ("torch", "multiprocessing", "multiprocess"):
            function, first, rest = call.get("target", 1), [], call.get("args", 3, ())
        else:
            return ABSENT
        if isinstance(function, Function) and function.node in self._stack:  # it starts itself, so isn't read again
            function = UNKNOWN
        args = [*first, *(rest if isinstance(rest, list | tuple) else [MORE])]
        before = len(self.calls)
        if call.name == "Process":  # it may never be started
            self.maybe(lambda: self.call(function, args, spread(call.get("kwargs", 4, {})), call.where))
        else:
            self.call(function, args, {}, call.where)
        self.workers[call] = self.calls[before:]
        return UNKNOWN

    def _standard(self, call: Call) -> Any:
        name, first = call.target.name, call.args[0] if call.args else None
        if name in SAME and call.args:
            return call.args[-1] if name == "typing.cast" else first if len(call.args) == 1 else UNKNOWN
        if name == "builtins.open":
            call.result.attrs["file"] = call.get("file", 0)
        if name == "torch.cuda.device_count":
            return self.device_count()
        if name == "os.getenv":
            return self._method(self.environ, "get", [*call.args, *call.keywords.values()], {})
        if name in ("os.putenv", "os.unsetenv") and call.args:
            self.store(self.environ, first, UNKNOWN)
        if name == "dataclasses.field":
            factory = call.keywords.get("default_factory")
            return self.call(factory, [], {}, call.where) if factory else call.get("default", None, UNKNOWN)
        if name in ("torch.distributed.is_initialized", "torch.distributed.is_available") and self.rank is not UNKNOWN:
            return True
        if name in ("yaml.safe_load", "yaml.load", "json.load") and isinstance(first, Thing):
            return self._config(first.attrs.get("file"), call)
        if name.startswith("dotenv."):
            self.environ[MORE] = UNKNOWN
        if name.startswith(EXTENDS_PATH) or call.library in CHANGES_PATH:
            self._extend_path(call)
        return ABSENT

    def _config(self, path: Any, call: Call) -> Any:
        if not self.arguments.file or self.arguments.file not in values.options(path):
            return UNKNOWN
        self.parsers.opens_config |= call.reach.certain and isinstance(path, str) and call.name != "load"
        return copy.deepcopy(self.arguments.document) if self.arguments.document else UNKNOWN

    def _extend_path(self, call: Call) -> None:
        """Where we can't compute the folder, it is usually one above the script."""
        self.path_extended = True
        words = [word for text in call.handed() if isinstance(text, str) for word in text.split()]
        self.may_install |= call.library == "pip" or "install" in words
        if call.target.name.startswith("sys.path.") and call.args:
            folder = call.args[-1]
            near = [self.cwd, *list(self.modules.search[0].parents)[:2]]
            self.modules.search += [Path(os.path.normpath(self.cwd / folder))] if isinstance(folder, str) else near

    def _expose(self, call: Call) -> None:
        """Code that we don't know may change the settings that it gets hold of, until training starts."""
        if self.calls_before_training is not None:
            return
        owner = call.target.owner
        if is_arguments(owner) and call.name.startswith("set_"):  # as in TrainingArguments.set_dataloader
            call.exposed = [owner]
        elif call.library not in FAMILIAR and call.library != "builtins" and call.name not in WRAPPERS.split():
            receivers = [owner] if _is_settings(owner) else []
            call.exposed = values.reachable([*receivers, *call.args, *call.keywords.values()])
        for item in call.exposed:
            if _is_settings(item):
                self.blur(item.attrs)
            elif isinstance(item, dict) and item is not self.environ:
                self.blur(item)
            elif item is self.library("sys").attrs["argv"] and isinstance(item, list):
                item.append(MORE)


def _is_settings(value: Any) -> bool:
    """Whether it holds parsed flags or a Trainer's arguments, or is a dataclass of the script's."""
    if not isinstance(value, Thing):
        return False
    return value.parsed or is_arguments(value) or bool(value.cls and value.cls.fields and not value.cls.base)


def _default(thing: Thing, name: str, trl: tuple[int, ...] | None) -> Any:
    if thing.library == "trl" and thing.last == "ModelConfig":
        if name == "dtype" and (trl is None or trl >= vocabulary.TRL_LOADS_FP32):
            return "float32" if trl else ABSENT
        return vocabulary.TRL_MODEL_DEFAULTS.get(name, ABSENT)
    if not is_arguments(thing) or name == "do_eval":
        return ABSENT
    if thing.library != "transformers" and name in ("bf16", "gradient_checkpointing", "learning_rate"):
        return ABSENT
    return either([], None) if name == "fsdp" else vocabulary.TRAINER_DEFAULTS.get(name, ABSENT)
