"""Reads the options of sbatch and srun as getopt_long does, and the variables that stand for them."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from preflight.facts.batch import Asked

Options = dict[str, Asked]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VALUED = _names(
    """account acctg-freq array batch bb bbf begin chdir cluster-constraint clusters comment constraint container
    container-id core-spec cores-per-socket cpu-freq cpus-per-gpu cpus-per-task deadline delay-boot dependency
    distribution error exclude export export-file extra extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node
    gpus-per-socket gpus-per-task gres gres-flags hint input job-name kill-on-invalid-dep licenses mail-type mail-user
    mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus network nodefile nodelist nodes ntasks ntasks-per-core
    ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output partition power prefer priority profile qos
    reservation segment signal sockets-per-node switches tasks-per-node thread-spec threads-per-core time time-min tmp
    tres-bind tres-per-task uid wait-all-nodes wckey wrap"""
)
VALUED_IN_SRUN = _names(
    """accel-bind bcast-exclude cpu-bind cpu_bind epilog het-group jobid mpi msg-timeout prolog relative slurmd-debug
    task-epilog task-prolog threads wait"""
)
# These take no value, or take one only after an equals sign.
SWITCHES = _names(
    """bcast compress contiguous disable-status exact exclusive get-user-env help hold ignore-pbs immediate
    kill-on-bad-exit label multi-prog nice no-allocate no-kill no-requeue overcommit overlap oversubscribe parsable
    preserve-env propagate pty quiet quit-on-interrupt reboot requeue resv-ports send-libs spread-job test-only
    unbuffered usage use-min-nodes verbose version wait x11"""
)
# Of pyxis and other plugins, which start a container.
CONTAINER_OPTIONS = ("container", "container-image", "container-name", "environment", "image")
VALUED_IN_PLUGINS = _names("container-mounts container-workdir container-env container-save").union(CONTAINER_OPTIONS)
LETTERS = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint", "c": "cpus-per-task",
    "D": "chdir", "d": "dependency", "E": "preserve-env", "e": "error", "F": "nodefile", "G": "gpus", "H": "hold",
    "h": "help", "I": "immediate", "i": "input", "J": "job-name", "K": "kill-on-bad-exit", "k": "no-kill",
    "L": "licenses", "l": "label", "M": "clusters", "m": "distribution", "N": "nodes", "n": "ntasks",
    "O": "overcommit", "o": "output", "p": "partition", "Q": "quiet", "q": "qos", "r": "relative", "S": "core-spec",
    "s": "oversubscribe", "T": "threads", "t": "time", "u": "unbuffered", "V": "version", "v": "verbose", "W": "wait",
    "w": "nodelist", "X": "disable-status", "x": "exclude", "Z": "no-allocate",
}  # fmt: skip
LETTERS_WITH_OPTIONAL_VALUE = "IKk"
MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
GPU_OPTIONS = ("gpus-per-node", "gres", "gpus-per-task", "gpus", "gpus-per-socket", "tres-per-task")

# What follows SBATCH_ or SLURM_ in the variable that stands for an option.
VARIABLES = {
    "partition": "PARTITION", "account": "ACCOUNT", "qos": "QOS", "constraint": "CONSTRAINT", "gres": "GRES",
    "gpus": "GPUS", "gpus-per-node": "GPUS_PER_NODE", "gpus-per-task": "GPUS_PER_TASK", "mem": "MEM_PER_NODE",
    "mem-per-cpu": "MEM_PER_CPU", "mem-per-gpu": "MEM_PER_GPU", "cpus-per-gpu": "CPUS_PER_GPU",
    "exclusive": "EXCLUSIVE", "clusters": "CLUSTERS", "job-name": "JOB_NAME",
}  # fmt: skip
SBATCH_VARIABLES = {
    **VARIABLES, "output": "OUTPUT", "error": "ERROR", "array": "ARRAY_INX", "export": "EXPORT",
    "tres-per-task": "TRES_PER_TASK",
}  # fmt: skip
SRUN_VARIABLES = {
    **VARIABLES, "nodes": "JOB_NUM_NODES", "ntasks": "NTASKS", "ntasks-per-node": "NTASKS_PER_NODE",
    "ntasks-per-gpu": "NTASKS_PER_GPU", "cpus-per-task": "CPUS_PER_TASK",
}  # fmt: skip


class ParsedLine(NamedTuple):
    """The words after sbatch or srun."""

    options: Options
    rest: list[str]  # the script or the command, with its arguments
    sure: bool = True  # no option that we don't know may have taken the first of `rest` as its value


def parse(argv: Sequence[str], origin: str, line: int = 0) -> ParsedLine:
    """Read options up to the first word that is none. `origin` is "srun", "sbatch" or "directive"."""
    valued = VALUED | VALUED_IN_PLUGINS
    if origin == "srun":
        valued |= VALUED_IN_SRUN
    options: Options = {}
    rest = list(argv)
    sure = True
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            return ParsedLine(options, rest)
        for name, value in _split(word, valued):
            sure = value is not None or name in valued or name in SWITCHES
            if value is None and name in valued and rest:
                value = rest.pop(0)
            if name == "tasks-per-node":
                name = "ntasks-per-node"
            options[name] = Asked(value or "", origin, line)
    return ParsedLine(options, rest, sure)


def _split(word: str, valued: frozenset[str]) -> list[tuple[str, str | None]]:
    """Give the options in one word by their long names, each with the value that is attached to it."""
    if word.startswith("--"):
        name, equals, value = word[2:].partition("=")
        return [(_unabbreviated(name, valued | SWITCHES), value if equals else None)]
    found: list[tuple[str, str | None]] = []
    for index, letter in enumerate(word[1:], start=2):
        name = LETTERS.get(letter, letter)
        if name in valued or letter in LETTERS_WITH_OPTIONAL_VALUE:
            return [*found, (name, word[index:] or None)]
        found.append((name, None))
    return found


def _unabbreviated(name: str, known: frozenset[str]) -> str:
    matches = [each for each in known if each.startswith(name)]
    if name not in known and len(matches) == 1:
        return matches[0]
    return name


def from_variables(env: Mapping[str, str], command: str) -> Options:
    """Read the variables that sbatch or srun takes in place of options."""
    prefix, endings = "SLURM_", SRUN_VARIABLES
    if command == "sbatch":
        prefix, endings = "SBATCH_", SBATCH_VARIABLES
    return {name: Asked(env[prefix + end], prefix + end) for name, end in endings.items() if prefix + end in env}


def for_step(job: Mapping[str, Asked], step: Mapping[str, Asked]) -> Options:
    """Lay srun's own options over those of its job."""
    options = dict(job)
    for group in (MEMORY_OPTIONS, GPU_OPTIONS):
        if any(name in step for name in group):
            options = {name: asked for name, asked in options.items() if name not in group}
    if "ntasks" in step:
        options.pop("ntasks-per-node", None)
    elif "ntasks-per-node" in step:
        options.pop("ntasks", None)
    # In a step, --exclusive only keeps the job's other steps off its CPUs.
    return options | {name: asked for name, asked in step.items() if name != "exclusive"}


def number(options: Mapping[str, Asked], name: str) -> int | None:
    """Read a positive count; of a range such as 2-4, the least."""
    if name not in options:
        return None
    found = re.match(r"\s*\+?([0-9]{1,6})($|[-,:])", options[name].value)
    if not found:
        return None
    return int(found[1]) or None


def size_in_bytes(text: str) -> int | None:
    """Read a size such as 900G. Without a unit it is in MiB."""
    found = re.fullmatch(r"([0-9]{1,15})(?:([KMGT])B?)?", text.strip(), re.IGNORECASE)
    if not found:
        return None
    power = "KMGT".index((found[2] or "M").upper()) + 1
    return int(found[1]) << (10 * power)


def gpus_in_gres(text: str) -> int | None:
    """Count the GPUs in a list such as "gpu:a100:4(S:0-1),nvme:1". None where it names no GPU, or no number."""
    counts = []
    for entry in re.sub(r"\(.*?\)", "", text).split(","):
        name, *details = re.split("[:=]", re.sub("^gres[/:]", "", entry))
        if name != "gpu":
            continue
        if details and re.fullmatch("[0-9]{1,4}", details[-1]):
            counts.append(int(details[-1]))
        elif len(details) <= 1 and "$" not in entry:
            counts.append(1)
    return sum(counts) if counts else None
