"""What the ranks fetch or send over HTTP can be reached."""

from collections.abc import Iterator

from preflight.core.findings import Finding, flagged, passed, skipped, unknown, warned
from preflight.core.plugins import check
from preflight.core.text import quote, size
from preflight.facts.disk import CacheDisk
from preflight.facts.job import Job
from preflight.facts.model import HubAnswer, ModelFiles, ModelUse
from preflight.facts.services import HubTraffic, Trackers, TrackerState
from preflight.facts.training import Training

PASSING = ("unreachable", "limited")  # these may clear, and the libraries try again for a while
# For each tracker: what keeps it on this machine, and what gives it a key.
TRACKERS = {
    "wandb": ("WANDB_MODE=offline", "wandb login"),
    "mlflow": ("MLFLOW_TRACKING_URI=sqlite:///mlflow.db", ""),
    "comet_ml": ("COMET_START_ONLINE=0", "comet login"),
    "neptune": ("NEPTUNE_MODE=offline", "export NEPTUNE_API_TOKEN=..."),
    "clearml": ("CLEARML_OFFLINE_MODE=1", "clearml-init"),
}


@check("hub")
def model_download(files: ModelFiles, answer: HubAnswer, disk: CacheDisk, use: ModelUse) -> Iterator[Finding]:
    """What the ranks fetch or send over HTTP can be reached."""
    if not files.download:
        yield _not_fetched(files)
    elif answer.outcome == "unasked":
        yield unknown(f"{files.name} is not cached; the Hub was not asked: {answer.detail}")
    elif use.described:  # the job may load another copy
        reason = "can be downloaded" if answer.outcome == "available" else _explain(answer, use.tool)[0]
        yield unknown(f"the job is not seen to fetch {files.name}", notes=(reason,))
    elif answer.outcome == "available":
        yield _room(files, answer, disk, use)
    elif answer.outcome == "offline" and files.damage:
        yield unknown(f"{files.name} is only partly cached: see model-files")
    else:
        yield _refusal(files, answer, use)


def _not_fetched(files: ModelFiles) -> Finding:
    if not files.cache:
        return skipped("the model is not fetched")
    if files.unread:
        return unknown(f"{files.name} may be only partly cached: see model-files")
    return passed(f"{files.name} is cached")


def _refusal(files: ModelFiles, answer: HubAnswer, use: ModelUse) -> Finding:
    summary, cause, fix = _explain(answer, use.tool)
    if files.other_cache:
        fix = "Use the cache that holds it; a cache_dir would overrule this:"
        fix += f"\n  export HF_HUB_CACHE={quote(files.other_cache)}"
    elif files.lookalike:
        fix = f"Did you mean this folder?\n  {quote(files.lookalike)}"
    elif answer.outcome in (*PASSING, "offline"):
        command = files.download_command(use.tool)
        fix += f"\nOr download it on a machine that shares this cache, and set HF_HUB_OFFLINE=1 here:\n  {command}"
    return flagged(
        summary,
        certain=use.hub and answer.outcome not in PASSING,
        fault="job" if answer.outcome in ("no-repository", "no-revision") else "environment",
        cause=f"{files.name} is not a folder here, and not in {files.cache}. {cause}",
        fix=fix,
        transient=answer.outcome in PASSING,
        data={"repository": answer.name, "outcome": answer.outcome},
    )


def _explain(answer: HubAnswer, tool: str, kind: str = "model") -> tuple[str, str, str]:
    """The summary, the cause and the fix."""
    name, host = answer.name, answer.endpoint
    page = name if kind == "model" else f"{kind}s/{name}"
    login = f"  {tool} {'auth login' if tool == 'hf' else 'login'}"
    sent = f"The token is from {answer.token}." if answer.token else "No token is set."
    return {
        "offline": (
            f"the {kind} is not cached, and the job is offline",
            f"{answer.detail} is set.",
            f"Let the job download it:\n  unset {answer.detail}",
        ),
        "unreachable": (
            f"the {kind} is not cached; {host} is unreachable",
            f"Asking {host} failed: {answer.detail}.",
            _way_through(answer.detail),
        ),
        "limited": (
            f"{host} is limiting your requests",
            f"It answered {answer.detail}, and every rank asks again. {sent}",
            "Wait a few minutes." if answer.token else f"Log in for a higher limit:\n{login}",
        ),
        "gated": (
            f"{name} is gated",
            f"The Hub gives it only to accounts that were granted access. {sent}",
            f"Ask for access at https://{host}/{page}, and log in with that account:\n{login}",
        ),
        "refused": (
            f"{host} refuses {name}",
            f"It answered {answer.detail}. {sent}",
            f"Use a token that may read it; HF_TOKEN overrules the saved login:\n{login}",
        ),
        "no-revision": (f"{name} has no such revision", "The Hub knows no such branch, tag or commit.", "Correct it."),
    }.get(answer.outcome) or (
        f"{name} is not on {host}",
        f"The Hub has no such repository, or it is private. {sent}",
        f"Correct the name, or log in if it is private:\n{login}",
    )


def _way_through(error: str) -> str:
    if "certificate" in error:
        return "Name your site's CA bundle in both SSL_CERT_FILE and REQUESTS_CA_BUNDLE."
    if "percent-encoded" in error:
        return "In that password, write # as %23, / as %2F, ? as %3F and @ as %40."
    return "Name a proxy in HTTPS_PROXY, or a mirror in HF_ENDPOINT."


def _room(files: ModelFiles, answer: HubAnswer, disk: CacheDisk, use: ModelUse) -> Finding:
    room, total = disk.room, sum(answer.model.shards) if answer.model else 0
    needed = max(total - disk.present, 0)
    data = {"needed": needed if total else None, "free": room and room.free}
    fix = "Keep the cache where you have room, and may write:\n  export HF_HUB_CACHE=/path/with/room"
    if room and room.obstacle:
        cause = f"{files.name} is not cached yet, and {room.obstacle}."
        return flagged("the cache can't be written", certain=use.hub, fault="environment", cause=cause, fix=fix)
    if not (room and total) or room.free is None:
        return unknown(f"{files.name} can be downloaded; the room for it is not known")
    if needed <= room.free:
        return passed(f"{size(needed)} to download; {size(room.free)} free", data=data, notable=True)
    takes_all = use.weights and not (answer.model and answer.model.parts)  # and not a variant, or only some parts
    return flagged(
        f"the model needs {size(needed)}; its cache has {size(room.free)} free",
        certain=use.hub and room.literal and takes_all,
        fault="environment",
        cause=f"The download of {files.name} into {files.cache} would end in 'No space left on device'.",
        fix=fix,
        data=data,
    )


@check("hub")
def datasets_and_uploads(traffic: HubTraffic, use: ModelUse, job: Job, training: Training) -> Iterator[Finding]:
    for answer in traffic.datasets:
        if answer.outcome == "available":
            yield passed(f"the Hub offers the dataset {answer.name}")
        elif answer.outcome == "unasked":
            yield unknown(f"the dataset {answer.name} is not cached; the Hub was not asked: {answer.detail}")
        else:
            summary, cause, fix = _explain(answer, use.tool, "dataset")
            cause = f"Loading {answer.name} would stop the job. {cause}"
            yield warned(summary, cause=cause, fix=fix, fault="environment", transient=answer.outcome in PASSING)
    if traffic.upload and not job.node_rank:
        yield _upload(traffic.upload, use, training)


def _upload(answer: HubAnswer, use: ModelUse, training: Training) -> Finding:
    if answer.outcome == "available":
        return passed("the token for push_to_hub is valid", notes=("its rights to the repository were not tried",))
    if answer.outcome == "unasked":
        return unknown(f"push_to_hub was not tried: {answer.detail}")
    reason = f"{answer.detail} is set" if answer.outcome == "offline" else answer.detail
    fix = _explain(answer, use.tool)[2]
    pushes = training.argument("push_to_hub")
    return flagged(
        f"push_to_hub can't work: {reason}",
        certain=use.hub and answer.outcome in ("offline", "refused") and bool(pushes and pushes.certain),
        fault="environment",
        cause="The Trainer creates the repository before the first step, and rank 0 would stop there.",
        fix="Turn push_to_hub off, and upload later. Or else:\n"
        + fix.replace("may read it", "may write").replace("download it", "go online"),
        transient=answer.outcome in PASSING,
    )


@check("hub")
def trackers(trackers: Trackers) -> Iterator[Finding]:
    for state in trackers.online:
        if state.keyless or state.error:
            yield _stuck(state)
        elif state.unasked:
            yield unknown(f"{state.name} was not contacted: {state.unasked}")
        else:
            yield passed(f"{state.name} answers at {state.host}")


def _stuck(state: TrackerState) -> Finding:
    local, login = TRACKERS[state.name]
    cause = f"Asking {state.host} failed: {state.error}. " if state.error else ""
    cause += "Rank 0 would stop or wait as it starts the tracker, and the others with it."
    fix = f"Log to this machine instead:\n  export {local}"
    if state.keyless:
        fix = f"Give it a key:\n  {login}\nOr l{fix[1:]}"
    if state.implicit:
        cause += f" {state.name} is on because it is installed and report_to names no other."
        fix += "\nOr give the Trainer:\n  --report_to none"
    return warned(
        f"{state.name} has no API key" if state.keyless else f"{state.name} can't reach {state.host}",
        cause=cause,
        fix=fix,
        fault="environment",
        transient=not state.keyless,
        data={"tracker": state.name},
    )
