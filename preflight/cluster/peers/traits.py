"""What should be the same on every node of a launch, by subject. It crosses the network, so it holds no secrets."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence

from preflight.core.plugins import Unavailable
from preflight.core.redaction import is_secret, redact_all, secrets_in
from preflight.core.text import count, dotted, size
from preflight.facts.gpus import Gpus
from preflight.facts.job import Job
from preflight.facts.model import Model
from preflight.facts.rehearsal import Transport
from preflight.facts.request import Environ
from preflight.system.files import BadFile, read_bytes

Traits = dict[str, dict[str, str]]

# Those that name a node's own hardware, or only steer logging.
OWN_SETTINGS = re.compile(r"DEBUG|_FILE|IFNAME|_HCA|GID_INDEX|HOSTID|_(HOME|ROOT|DIR|PATH|VERSION)$|_RAS_")
OWN_FLAGS = re.compile(r"(node|machine|local|group|global).?(rank|id)|^-+rank$|host|addr|dir|path|name|log")
LONGEST = 60  # characters of a value; a longer one travels as a digest


def of_job(job: Job, environ: Environ) -> Traits:
    rendezvous = {"the number of nodes": f"{job.min_nodes}:{job.nnodes}" if job.rendezvous == "c10d" else job.nnodes}
    rendezvous |= {"the rendezvous backend": job.rendezvous, "--rdzv-id": job.rendezvous_id}
    work = dict(_flags(job.program.arguments))
    if job.program.script:
        work["the script"] = _script(job, environ)
    traits = {"rendezvous": {name: str(value) for name, value in rendezvous.items()}, "job": work}
    return traits | ({"ranks": {"ranks per node": str(job.nproc_per_node)}} if job.nproc_per_node else {})


def of_gpus(transport: Transport, gpus: Gpus | None) -> Traits:
    traits = {"settings": {name: value for name, value in transport.settings.values.items() if _is_shared(name)}}
    if transport.gpus is not None:
        traits["gpus"] = {"the GPU count": str(len(transport.gpus))}
    if gpus and gpus.driver:
        traits["driver"] = {"the driver": gpus.driver}
    if transport.nccl and transport.backend == "nccl":
        traits["nccl"] = {"NCCL": dotted(transport.nccl)}
    return traits


def _is_shared(setting: str) -> bool:
    return setting.startswith("NCCL_") and not OWN_SETTINGS.search(setting)


def of_model(model: Model | None) -> Traits:
    """Only what is on the node: what it has yet to download will be the same."""
    if not model or not model.config or model.origin == "hub":
        return {}
    traits = {"model": {"the model's config": _digest(json.dumps(model.config, sort_keys=True).encode())}}
    if model.origin == "folder":
        weights = f"{count(len(model.shards), 'file')}, {size(sum(model.shards))}"
        traits["weights"] = {"the model's weights": f"{weights}, {_digest(repr(sorted(model.shards)).encode())}"}
    return traits


def fit_to_send(traits: Traits, job: Job) -> Traits:
    hidden = redact_all(traits, secrets_in(job.env, job.program.arguments))
    return {
        subject: {name: _brief(value) for name, value in values.items() if not is_secret(name)}
        for subject, values in hidden.items()
    }


def _flags(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for word in arguments:
        if found := re.fullmatch(r"(--?[A-Za-z][\w.-]{0,60})(?:=(.*))?", word, re.DOTALL):
            current = values[found[1]] = [] if found[2] is None else [found[2]]
        else:
            current.append(word)
    return ((flag, " ".join(words) or "set") for flag, words in values.items() if not OWN_FLAGS.search(flag))


def _script(job: Job, environ: Environ) -> str:
    """By its content, since its folder may differ."""
    script = job.program.script or ""
    try:
        return _digest(read_bytes(environ.path(script))) if job.program.kind == "file" else script.rpartition("/")[2]
    except (BadFile, Unavailable):
        return "unread"


def _brief(value: str) -> str:
    return value if len(value) <= LONGEST else _digest(value.encode(errors="replace"))


def _digest(data: bytes) -> str:
    return f"sha256 {hashlib.sha256(data).hexdigest()[:8]}"
