"""Every option, once: the same entry reads a flag, a PREFLIGHT_* variable, a settings file and `inspect()`."""

import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from preflight.core.findings import Status
from preflight.report import FORMATS
from preflight.settings.risks import Risk, always, replaces_a_file, when_off, when_on

YES = ("1", "true", "yes", "on")
NO = ("0", "false", "no", "off")
SECONDS_IN = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
LONGEST_DURATION = 30 * 86400

# Each of these readers raises `ValueError` with what it wants instead.


def text(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not value:
        raise ValueError("some text")
    return os.fspath(value)


def switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in YES + NO:
        raise ValueError("true or false")
    return word in YES


def number(value: object, least: int = 1, most: int = 10**9) -> int:
    word = str(value).strip()
    if re.fullmatch(r"[0-9]{1,10}", word) and least <= int(word) <= most:
        return int(word)
    raise ValueError(f"a whole number from {least} to {most:,}")


def duration(value: object) -> float:
    found = re.fullmatch(r"([0-9]*\.?[0-9]+) *([a-z]*)", str(value).strip().lower())
    if found and found[2] in SECONDS_IN:
        seconds = float(found[1]) * SECONDS_IN[found[2]]
        if 0 < seconds <= LONGEST_DURATION:
            return seconds
    raise ValueError("a time such as 30, 90s, 10m or 2h")


def names(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        value = value.split(",")
    if not isinstance(value, list | tuple | set) or not all(isinstance(item, str) for item in value):
        raise ValueError("a list of names")
    return tuple(item.strip() for item in value if item.strip())


def version(value: object) -> str:
    word = str(value).strip()
    has_lost_its_zeros = isinstance(value, float)  # 550.90 without quotes
    if has_lost_its_zeros or not re.fullmatch(r"[0-9]+(\.[0-9]+)*", word):
        raise ValueError('a version such as "550.90"')
    return word


class OptionSpec(NamedTuple):
    """One option of ours."""

    name: str
    group: str
    read: Callable[[Any], Any] | tuple[str, ...]  # a reader, or the choices
    help: str
    metavar: str = ""
    # Anyone may have written a project's file, so a value there is passed over if this names a risk in it.
    # Give one to every setting that can run a program, reach a host or write a file.
    risk: Risk | None = None

    @property
    def key(self) -> str:
        return self.name.replace("_", "-")

    @property
    def flag(self) -> str:
        return f"--{self.key}"

    @property
    def is_switch(self) -> bool:
        return self.read is switch

    @property
    def is_list(self) -> bool:
        return self.read is names

    def parse(self, value: object) -> Any:
        """Read a value of any source. Raises `ValueError` with what is wanted."""
        if not isinstance(self.read, tuple):
            return self.read(value)
        word = str(value).strip().lower()
        if word not in self.read:
            raise ValueError(f"one of {', '.join(self.read)}")
        if self.name == "fail_on":
            return Status(word)
        return word

    def spell(self, value: Any) -> str:
        """Write a parsed value as a flag."""
        if value is True:
            return self.flag
        if value is False:
            return f"--no-{self.key}"
        if self.is_list:
            value = ",".join(value)
        return f"{self.flag}={value}"


# The groups, of which each command takes some.
REPORT = "report"
VERDICT = "verdict"
CHECKS = "checks"
READING = "reading"
LIVE = "live"
WAIT = "wait"
MACHINE = "machine"
HARDWARE = "hardware"
RUN = "run"
JOB = "job"

_DTYPES = ("fp32", "fp16", "bf16")
SETTINGS = {
    setting.name: setting
    for setting in (
        OptionSpec("format", REPORT, FORMATS, "The report's format."),
        OptionSpec("output", REPORT, text, "Write the report to this file, atomically.", "FILE", risk=replaces_a_file),
        OptionSpec("verbose", REPORT, switch, "Show every finding, its assumptions, and where each value came from."),
        OptionSpec("fail_on", VERDICT, ("fail", "warn", "unknown"), "The least status that gives a non-zero exit."),
        OptionSpec("fault", VERDICT, ("node",), "Exit non-zero only for a certain failure of the node."),
        OptionSpec("only", CHECKS, names, "Run only these checks.", "IDS"),
        OptionSpec("skip", CHECKS, names, "Leave these checks out.", "IDS"),
        OptionSpec("warn_only", CHECKS, names, "These checks may not stop a job.", "IDS"),
        OptionSpec("strict", CHECKS, names, "These checks' warnings count as failures.", "IDS"),
        OptionSpec("expect_gpus", CHECKS, number, "Fail if the node has fewer GPUs.", "N"),
        OptionSpec("expect_driver", CHECKS, version, "The driver that the node should have, such as 550.", "VERSION"),
        OptionSpec("expect_ib_ports", CHECKS, number, "Fail if fewer InfiniBand or RoCE ports are active.", "N"),
        OptionSpec(
            "timeout",
            READING,
            duration,
            "The whole deadline: 10 s, or longer with --smoke, --live or --peers.",
            "SECONDS",
        ),
        OptionSpec(
            "python",
            READING,
            text,
            "The job's interpreter; by default the launcher's.",
            "PATH",
            risk=always("names a program to run"),
        ),
        OptionSpec("offline", READING, switch, "Contact no other host.", risk=when_off("lets us contact other hosts")),
        OptionSpec(
            "never_stale", READING, names, "Command lines that are never leftovers; * matches any text.", "PATTERNS"
        ),
        OptionSpec("live", LIVE, switch, "Rehearse the job's collectives.", risk=when_on("runs the job's Python")),
        OptionSpec(
            "peers",
            LIVE,
            switch,
            "Meet the job's other nodes, and reach one verdict.",
            risk=when_on("contacts other hosts"),
        ),
        OptionSpec(
            "smoke",
            LIVE,
            switch,
            "Try the job for two steps on a miniature of its model, in a sandbox.",
            risk=when_on("runs the job's code"),
        ),
        OptionSpec("wait", WAIT, duration, "Retry this long while the obstacles may pass, such as a busy GPU.", "TIME"),
        OptionSpec(
            "machine",
            MACHINE,
            text,
            "Judge against a snapshot, not this machine.",
            "FILE",
            risk=always("replaces what we see of this machine"),
        ),
        OptionSpec("gpus", HARDWARE, text, "Each node's GPUs: 8x80GiB or 8xH100.", "NxCARD"),
        OptionSpec("ram", HARDWARE, text, "Each node's RAM, such as 512GiB.", "SIZE"),
        OptionSpec("watch", RUN, switch, "Stay beside the job, and explain it if it dies."),
        OptionSpec("fix", RUN, switch, "Move to a free port and set the right interface, where needed."),
        OptionSpec(
            "intercept",
            RUN,
            switch,
            "Check each launch that a shell or batch script makes.",
            risk=when_on("runs a script with our hook in it"),
        ),
        OptionSpec("model", JOB, text, "A folder, config.json, Hub id, or size such as 7B.", "MODEL"),
        OptionSpec("nnodes", JOB, lambda value: number(value, most=10**5), "Nodes in the job.", "N"),
        OptionSpec("nproc_per_node", JOB, lambda value: number(value, most=4096), "Ranks on each node.", "N"),
        OptionSpec("master_addr", JOB, text, "The rendezvous host.", "HOST", risk=always("names a host to contact")),
        OptionSpec("master_port", JOB, lambda value: number(value, most=65535), "The rendezvous port.", "PORT"),
        OptionSpec("strategy", JOB, ("ddp", "fsdp", "zero1", "zero2", "zero3"), "How the model is spread."),
        OptionSpec("offload", JOB, ("none", "optimizer", "all"), "What is kept in host memory."),
        OptionSpec("tuning", JOB, ("full", "lora", "qlora"), "What is trained."),
        OptionSpec("lora_rank", JOB, number, "LoRA's rank.", "N"),
        OptionSpec("lora_targets", JOB, names, "The modules that LoRA adapts.", "A,B"),
        OptionSpec("precision", JOB, _DTYPES, "What is computed in."),
        OptionSpec("pure", JOB, switch, "No autocast and no fp32 master copy."),
        OptionSpec("weights_dtype", JOB, _DTYPES, "What the weights are loaded as."),
        OptionSpec("optimizer", JOB, text, "By transformers' names, such as adamw_torch.", "NAME"),
        OptionSpec("micro_batch", JOB, number, "Sequences per rank and step.", "N"),
        OptionSpec("seq_len", JOB, number, "Tokens per sequence.", "N"),
        OptionSpec("gradient_checkpointing", JOB, switch, "Activations are recomputed."),
        OptionSpec("attention", JOB, ("eager", "sdpa", "flash"), "The attention kernel."),
        OptionSpec("fused_loss", JOB, switch, "The logits are never held whole."),
        OptionSpec("output_dir", JOB, text, "Where checkpoints go.", "FOLDER"),
    )
}
