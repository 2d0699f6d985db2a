"""What should be the same on every node of a launch, by subject. It crosses the network, so it holds no secrets."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence

from preflight.cluster.differences import NODE_COUNT, is_nccl_setting
from preflight.core.plugins import Unavailable
from preflight.core.redaction import is_secret, redact_all, secrets_in
from preflight.core.text import count, size
from preflight.facts.gpus import Gpus
from preflight.facts.job import Job
from preflight.facts.model import Model
from preflight.facts.peers import Endpoint
from preflight.facts.rehearsal import Transport
from preflight.facts.request import Environ
from preflight.knowledge import versions
from preflight.system.files import BadFile, read_bytes

TextTraits = dict[str, dict[str, str]]

FLAG = re.compile(r"(--?[A-Za-z][\w.-]{0,60})(?:=(.*))?", re.DOTALL)
# The script's flags that name a node's own place, folders or logs.
OWN_FLAGS = re.compile(r"(node|machine|local|group|global).?(rank|id)|^-+rank$|host|addr|dir|path|name|log")
LONGEST = 60  # characters of a value; a longer one travels as a digest


def of_job(job: Job, environ: Environ) -> TextTraits:
    nodes = str(job.nnodes)
    if job.rendezvous == "c10d":
        nodes = f"{job.min_nodes}:{job.nnodes}"
    traits = {
        "rendezvous": {NODE_COUNT: nodes, "the rendezvous backend": job.rendezvous, "--rdzv-id": job.rendezvous_id},
        "job": _flags(job.program.arguments),
    }
    if job.program.script:
        traits["job"]["the script"] = _script(job, environ)
    if job.nproc_per_node:
        traits["ranks"] = {"ranks per node": str(job.nproc_per_node)}
    return traits


def of_gpus(transport: Transport, gpus: Gpus | None) -> TextTraits:
    settings = {name: value for name, value in transport.settings.values.items() if is_nccl_setting(name)}
    traits = {"settings": settings}
    if transport.gpus is not None:
        traits["gpus"] = {"the GPU count": str(len(transport.gpus))}
    if gpus and gpus.driver:
        traits["driver"] = {"the driver": gpus.driver}
    if transport.nccl and transport.backend == "nccl":
        traits["nccl"] = {"NCCL": versions.spell(transport.nccl)}
    return traits


def of_network(endpoints: Iterable[Endpoint]) -> TextTraits:
    mtus = [endpoint.mtu for endpoint in endpoints if endpoint.needed and endpoint.mtu]
    if not mtus:
        return {}
    return {"mtu": {"the MTU": str(min(mtus))}}


def of_model(model: Model | None) -> TextTraits:
    """Describe the model if it is on the node. What a node has yet to download will be the same."""
    if not model or not model.config or model.origin == "hub":
        return {}
    config = json.dumps(model.config, sort_keys=True)
    traits = {"model": {"the model's config": _digest(config)}}
    if model.origin == "folder":
        files = count(len(model.shards), "file")
        sizes = _digest(repr(sorted(model.shards)))
        traits["weights"] = {"the model's weights": f"{files}, {size(sum(model.shards))}, {sizes}"}
    return traits


def fit_to_send(traits: TextTraits, job: Job) -> TextTraits:
    """Take the secrets out, and shorten long values."""
    redacted = redact_all(traits, secrets_in(job.env, job.program.arguments))
    safe = {}
    for subject, values in redacted.items():
        safe[subject] = {name: _brief(value) for name, value in values.items() if not is_secret(name)}
    return safe


def _flags(argv: Sequence[str]) -> dict[str, str]:
    """Return the value of each flag that the nodes should share, however it is spelt."""
    flags: dict[str, list[str]] = {}
    values: list[str] = []  # those of the last flag
    for argument in argv:
        flag = FLAG.fullmatch(argument)
        if not flag:
            values.append(argument)
            continue
        name, attached_value = flag.groups()
        values = []
        flags[name] = values
        if attached_value is not None:
            values.append(attached_value)
    return {name: " ".join(values) or "set" for name, values in flags.items() if not OWN_FLAGS.search(name)}


def _script(job: Job, environ: Environ) -> str:
    """Identify the script by its content, since its folder may differ."""
    script = job.program.script or ""
    if job.program.kind != "file":
        return script.rpartition("/")[2]
    try:
        return _digest(read_bytes(environ.path(script)))
    except (BadFile, Unavailable):
        return "unread"


def _brief(value: str) -> str:
    if len(value) > LONGEST:
        return _digest(value)
    return value


def _digest(data: str | bytes) -> str:
    if isinstance(data, str):
        data = data.encode(errors="replace")
    return f"sha256 {hashlib.sha256(data).hexdigest()[:8]}"
