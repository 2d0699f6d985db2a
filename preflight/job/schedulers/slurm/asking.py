"""Asks the cluster's own Slurm about a request. Nothing is queued."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from preflight.core.plugins import Unavailable
from preflight.core.text import MiB
from preflight.facts.batch import Asked
from preflight.facts.request import Environ
from preflight.job.schedulers.records import PartitionNode
from preflight.job.schedulers.slurm.options import gpus_in_gres
from preflight.system.child import run_child

REFUSAL = re.compile(r"(?m)^(?:allocation failure|\S*sbatch(?:: error|: fatal|(?=: (?:unrecog|invalid|option)))): (.+)")
# sbatch fails with these words too, but they say nothing of the request.
NO_ANSWER = re.compile(
    r"contact|connect|timed out|munge|authenticat|credential|protocol|configuration (source|file)|zero bytes|socket"
    r"|slurm\.conf|plugin.*(load|init)|(load|init).*plugin|unspecified error|temporar|busy|try again|standby|resolve",
    re.IGNORECASE,
)
NODE_FORMAT = "--format=%P|%c|%m|%Z|%t|%G"
IN_SERVICE = re.compile(r"(idle|mix|alloc|comp|plnd)[+~*#-]?")
DEFAULTS = {"mem": "DefMemPerNode", "mem-per-cpu": "DefMemPerCPU", "mem-per-gpu": "DefMemPerGPU"}


class Answer(NamedTuple):
    """What Slurm says of a request."""

    version: tuple[int, int] | None = None
    accepts: bool = False
    refusal: str = ""  # in its own words
    node: PartitionNode = PartitionNode()
    all_in_service: bool = True  # else it may refuse now what it will run once those nodes are back


def ask(
    sbatch: str, arguments: Sequence[str], options: Mapping[str, Asked], environ: Environ, seconds: float
) -> Answer:
    """Have `sbatch --test-only` judge the request, and read its partition."""
    program = _find(sbatch, environ)
    if program is None:
        return Answer()
    folder = os.path.dirname(program)
    questions = [
        [program, "--version"],
        [program, "--test-only", *arguments],
        [f"{folder}/sinfo", "--noheader", "--all", "--exact", NODE_FORMAT],
        [f"{folder}/scontrol", "--oneliner", "--all", "show", "partition"],
        [f"{folder}/scontrol", "show", "config"],
    ]
    with ThreadPoolExecutor(len(questions)) as pool:
        version, test, nodes, partitions, config = pool.map(lambda argv: _run(argv, environ, seconds), questions)
    answer = Answer(version=_version(version.output), accepts=test.succeeded, refusal=_refusal(test))
    if "clusters" in options:  # those commands told of this cluster, not of that one
        return answer
    rows = _rows_of_partition(nodes.output, options)
    if not rows:
        return answer
    all_in_service = all(IN_SERVICE.fullmatch(row[4]) for row in rows)
    return answer._replace(node=_node(rows, partitions.output, config.output), all_in_service=all_in_service)


def ask_version(sbatch: str, environ: Environ, seconds: float) -> Answer:
    """Ask only what needs no other host."""
    program = _find(sbatch, environ)
    has_own_config = os.path.exists(environ.variables.get("SLURM_CONF", "/etc/slurm/slurm.conf"))
    if program is None or not has_own_config:  # without one, sbatch would look for the controller to fetch it
        return Answer()
    return Answer(version=_version(_run([program, "--version"], environ, seconds).output))


def _find(name: str, environ: Environ) -> str | None:
    if "/" in name:
        return shutil.which(environ.path(name))
    return shutil.which(name, path=environ.variables.get("PATH", os.defpath))


class SlurmReply(NamedTuple):
    succeeded: bool
    output: str = ""
    errors: str = ""


def _run(argv: list[str], environ: Environ, seconds: float) -> SlurmReply:
    env = {name: value for name, value in environ.variables.items() if not name.startswith("SINFO_")}
    try:
        done = run_child(argv, timeout=seconds, env={**env, "LC_ALL": "C"}, cwd=environ.cwd)
    except Unavailable:
        return SlurmReply(succeeded=False)
    return SlurmReply(done.returncode == 0, done.stdout, done.stderr)


def _version(text: str) -> tuple[int, int] | None:
    found = re.match(r"slurm\S* ([0-9]+)\.([0-9]+)", text)
    return (int(found[1]), int(found[2])) if found else None


def _refusal(test: SlurmReply) -> str:
    reasons = REFUSAL.findall(test.errors)
    if test.succeeded or NO_ANSWER.search(test.errors):
        return ""
    return "; ".join(reason.strip(" .") for reason in reasons[:3])


def _rows_of_partition(table: str, options: Mapping[str, Asked]) -> list[list[str]]:
    """Pick sinfo's rows for the partitions that the request names, or for the default one."""
    rows = [line.split("|") for line in table.splitlines()]
    rows = [row for row in rows if len(row) == 6 and all(field.isdecimal() for field in row[1:4])]
    if "partition" not in options:
        return [row for row in rows if row[0].endswith("*")]
    names = options["partition"].value.split(",")
    return [row for row in rows if row[0].rstrip("*") in names]


def _node(rows: list[list[str]], partitions: str, config: str) -> PartitionNode:
    """Describe the partition by the most that any of its nodes holds."""
    names = list(dict.fromkeys(row[0].rstrip("*") for row in rows))
    own = "\n".join(line for line in partitions.splitlines() if line.split(" ")[0].partition("=")[2] in names)
    memory = max(int(row[2]) for row in rows) * MiB
    gpus = max(gpus_in_gres(row[5]) or 0 for row in rows)
    return PartitionNode(
        name=f"partition {','.join(names)}",
        gpus=gpus or None,  # a site need not tell Slurm of its GPUs
        schedules_gpus=gpus > 0,
        cpus=max(int(row[1]) for row in rows),
        memory=memory if memory > MiB else None,  # 1 is what Slurm says where the site has not told it
        threads_per_core=max(1, *(int(row[3]) for row in rows)),
        whole="OverSubscribe=EXCLUSIVE" in own or "select/linear" in config,
        defaults=_defaults(own, config) if len(names) == 1 and own else {},
    )


def _defaults(partition: str, config: str) -> dict[str, int]:
    """Read what a request gets where it is silent. The partition's word goes before the cluster's."""
    defaults = {"cpus-per-gpu": _setting("DefCpuPerGPU", partition) or _setting("DefCpuPerGPU", config)}
    for text in (config, partition):
        found = {option: _setting(key, text) * MiB for option, key in DEFAULTS.items()}
        if found["mem"] or found["mem-per-cpu"]:
            defaults |= {"mem": found["mem"], "mem-per-cpu": found["mem-per-cpu"]}
        if found["mem-per-gpu"]:
            defaults["mem-per-gpu"] = found["mem-per-gpu"]
    return defaults


def _setting(key: str, text: str) -> int:
    found = re.search(rf"\b{key} *= *([0-9]+)", text, re.IGNORECASE)
    return int(found[1]) if found else 0
