"""What to change in a job (edits), and how one job says it (spellings and lines).

A check says only what to change. Its `fix` is a list of prose and edits:

    yield warned(
        "512 loader workers on 16 cores",
        fix=["Use fewer:", Edit("loader_workers", 2), "Or use fewer threads:", Variable("OMP_NUM_THREADS", 1)],
    )

`preflight.job.edits` then writes each edit as the job at hand takes it, into `Finding.fix` and `Finding.lines`:

    --dataloader_num_workers 2                 a flag that the script declares
    dataloader_num_workers: 2  # in sft.yaml   a key of a framework's file
    num_workers=2  # train.py:31               a keyword in the script

Edits that stand side by side are one change, and are written together. Prose parts one choice from the next.
A test sees the job's text with `preflight.job.edits.write_fix(finding, job, training).fix`.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from preflight.core.text import printable, quote


@dataclass(frozen=True)
class NewValue:
    """What every edit holds. Its class says what kind of thing `name` is."""

    name: str
    value: Any


class Edit(NewValue):
    """Give a field of `Job` or `Training` a new value. `preflight.job.edits` lists the names."""


class TrainerArgument(NewValue):
    """Set one of the Trainer's arguments, as in `TrainerArgument("ddp_timeout", 7200)`. None removes it."""


class DeepSpeedKey(NewValue):
    """Set a key of DeepSpeed's config, as in `DeepSpeedKey("zero_optimization.stage", 3)`. None removes it."""


class AccelerateKey(NewValue):
    """Set one of `accelerate launch`'s settings, as in `AccelerateKey("fsdp_offload_params", True)`."""


class Variable(NewValue):
    """Set a variable of the job's environment. None unsets it."""


@dataclass(frozen=True)
class SpelledEdit(NewValue):
    """Set something where a reader met it, such as a key that no other code knows. None removes it."""

    spelling: "Spelling"


AnyEdit = SpelledEdit | Edit | TrainerArgument | DeepSpeedKey | AccelerateKey | Variable
Fix = str | Sequence[str | AnyEdit]
"""Plain text, or paragraphs of prose with edits between them."""

Form = Literal[
    "launcher flag",  # before the script: --nproc-per-node 4
    "flag",  # after the script, or of a framework's command: --max_length 512
    "switch",  # such a flag that takes no value, so is on or absent: --packing
    "override",  # at the end of the command: cutoff_len=512
    "variable",  # export NCCL_DEBUG=INFO
    "directive",  # #SBATCH --mem=64G
    "scheduler flag",  # srun --mem=64G ...
    "yaml key",  # cutoff_len: 512  # in sft.yaml
    "json key",  # "stage": 3  # in ds.json, under zero_optimization
    "keyword",  # batch_size=4  # train.py:31
    "new file",  # echo '{...}' > zero3.json
    "option",  # one of our own, for a job that is only described: --micro-batch 4
    "code",  # a line of Python for the script, held whole in `name`
    "prose",  # the job has no way to say it that we know; `name` says what to do
]
OPPOSITES = ((True, False), (False, True))  # the `words` of a spelling such as --no_packing


class Code(str):
    """A value that is Python's source, such as torch.bfloat16, and so gets no quotes in a keyword."""


class Line(NamedTuple):
    """One thing to type, in one place. A value of None removes the setting."""

    form: Form
    name: str  # the flag with its dashes, the variable, or the key, with dots if it is nested
    value: Any = None
    where: str = ""  # the file or "train.py:31", as it is shown; of a launcher's flag, perhaps the command
    path: str = ""  # the file to change, where `where` is not its path from the job's folder
    shown: str = ""  # the text, where the launcher's descriptor has written it

    @property
    def text(self) -> str:
        """The line as a report shows it."""
        if self.shown:
            return self.shown
        if self.form == "code":
            return self.name
        if self.form == "prose":
            return f"# {self.name}"
        if self.form == "new file":
            return f"echo {quote(json.dumps(self.value))} > {quote(self.name)}"
        if self.value is None or (self.form == "switch" and not self.value):
            return self._removal()
        if self.form == "variable":
            return f"export {self.name}={_shell_word(self.value)}"
        if self.form == "directive":
            return f"{self.where} {self.name}={_shell_word(self.value)}"
        if self.form == "scheduler flag":
            return f"{self.where} {self.name}={_shell_word(self.value)} ..."
        if self.form == "override":
            return f"{quote(self.name)}={_shell_word(self.value)}"
        if self.form == "yaml key":
            return self._in_file(f"{printable(self._key)}: {_yaml(self.value)}")
        if self.form == "json key":
            return self._in_file(f"{json.dumps(self._key)}: {json.dumps(self.value)}")
        if self.form == "keyword":
            return f"{self.name}={_python(self.value)}  # {printable(self.where)}"
        if self.form == "launcher flag" and self.where:
            return f"{self.where} {self.flag_text} ..."
        return self.flag_text

    @property
    def argv(self) -> tuple[str, ...]:
        """The words that a flag or an override adds to a command."""
        if self.form == "override":
            return (f"{self.name}={_word(self.value)}",)
        if self.value is True and self.form in ("switch", "launcher flag", "option"):
            return (self.name,)
        return (self.name, _word(self.value))

    @property
    def flag_text(self) -> str:
        return " ".join(map(quote, self.argv))

    @property
    def _key(self) -> str:
        return self.name.rpartition(".")[2]

    def _in_file(self, text: str) -> str:
        section = self.name.rpartition(".")[0]
        if section:
            return f"{text}  # in {printable(self.where)}, under {printable(section)}"
        return f"{text}  # in {printable(self.where)}"

    def _removal(self) -> str:
        if self.form == "variable":
            return f"unset {self.name}"
        if self.where:
            return printable(f"# remove {self.name} from {self.where}")
        return printable(f"# remove {self.name}")


class Spelling(NamedTuple):
    """How a job sets one thing: a `Line` that lacks only its value."""

    form: Form
    name: str = ""  # empty in a pattern, which `named` completes
    where: str = ""
    path: str = ""
    words: tuple[tuple[Any, Any], ...] = ()  # our value and the job's, where they differ: ("eager", "disabled")

    def line(self, value: Any) -> Line:
        for ours, theirs in self.words:
            if value == ours:
                return Line(self.form, self.name, theirs, self.where, self.path)
        return Line(self.form, self.name, value, self.where, self.path)

    def named(self, name: str) -> "Spelling":
        """The spelling of another setting in the same place."""
        if self.form == "switch":
            return self._replace(form="flag", name=f"--{name}", words=())
        if self.form in ("flag", "launcher flag"):
            name = f"--{name}"
        elif self.name.endswith((".", "++")):  # a pattern for the keys of one section
            name = self.name + name
        return self._replace(name=name, words=())


def option_name(setting: str) -> str:
    """Name our own option that describes a setting, as --micro-batch does micro_batch."""
    return "--" + setting.replace("_", "-")


def prose(text: str) -> Line:
    """A change that the job has no known way to say."""
    return Line("prose", text)


def code(text: str) -> Line:
    """A line of Python to put in the script."""
    return Line("code", text)


def texts(lines: Iterable[Line]) -> list[str]:
    """The lines as a report shows them. Flags that follow each other in one named command share a line."""
    shown: list[str] = []
    command = ""
    for line in lines:
        in_command = line.form == "launcher flag" and line.value is not None and bool(line.where)
        if in_command and line.where == command:
            shown[-1] = f"{shown[-1].removesuffix(' ...')} {line.flag_text} ..."
        else:
            shown.append(line.text)
        command = line.where if in_command else ""
    return shown


def plain_text(steps: Iterable[str | AnyEdit]) -> str:
    """A fix before it is written for any job."""
    shown = []
    for step in steps:
        if isinstance(step, str):
            shown.append(step)
        elif isinstance(step, SpelledEdit):
            shown.append("  " + step.spelling.line(step.value).text)
        elif isinstance(step, Variable):
            shown.append("  " + Line("variable", step.name, step.value).text)
        else:
            shown.append(printable(f"  # set {step.name} to {step.value}"))
    return "\n".join(shown)


def _word(value: Any) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value)
    return str(value)


def _shell_word(value: Any) -> str:
    return quote(_word(value))


def _yaml(value: Any) -> str:
    """JSON is YAML too. Only text that YAML could not take for anything else goes without quotes."""
    plain = isinstance(value, str) and re.fullmatch(r"[A-Za-z/][\w/.-]*( [\w/.-]+)*", value, re.ASCII)
    if plain and value.lower() not in ("yes", "no", "on", "off", "true", "false", "null"):
        return str(value)
    return json.dumps(value)


def _python(value: Any) -> str:
    if isinstance(value, Code):
        return value
    if isinstance(value, str):
        return json.dumps(value)
    return repr(value)
