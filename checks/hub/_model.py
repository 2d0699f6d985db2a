"""For `hub`: a model that has yet to be downloaded."""

from preflight.core.edits import Variable
from preflight.core.findings import Finding, flagged, passed, unknown
from preflight.core.text import quote, size
from preflight.facts.disk import CacheDisk
from preflight.facts.model import HubAnswer, ModelFiles, ModelUse

from ._refusals import TRANSIENT, explain_refusal

MISNAMED = ("no-repository", "no-revision")
MOVE_THE_CACHE = "Set HF_HUB_CACHE to a folder where you have room, and may write."


def not_downloadable(files: ModelFiles, answer: HubAnswer, use: ModelUse) -> Finding:
    refusal = explain_refusal(answer, use.tool)
    transient = answer.outcome in TRANSIENT
    fix = refusal.fix
    if files.other_cache:
        variable = Variable("HF_HUB_CACHE", str(files.other_cache))
        fix = ["Use the cache that holds it; a cache_dir would overrule this:", variable]
    elif files.lookalike:
        fix = ["Did you mean this folder?", f"  {quote(files.lookalike)}"]
    elif transient or answer.outcome == "offline":
        fix = [
            *fix,
            "Or download it on a machine that shares this cache, and set HF_HUB_OFFLINE=1 here:",
            f"  {files.download_command(use.tool)}",
        ]
    return flagged(
        refusal.summary,
        certain=use.hub and not transient,
        fault="job" if answer.outcome in MISNAMED else "environment",
        cause=f"{files.name} is not a folder here, and not in {files.cache}. {refusal.cause}",
        fix=fix,
        transient=transient,
        data={"repository": answer.name, "outcome": answer.outcome},
    )


def cache_space(files: ModelFiles, answer: HubAnswer, disk: CacheDisk, use: ModelUse) -> Finding:
    """Judge whether the cache can take the download."""
    filesystem = disk.room
    model = answer.model
    if filesystem and filesystem.obstacle:
        return flagged(
            "the cache can't be written",
            certain=use.hub,
            fault="environment",
            cause=f"{files.name} is not cached yet, and {filesystem.obstacle}.",
            fix=MOVE_THE_CACHE,
        )
    if not filesystem or filesystem.free is None or not model or not sum(model.shards):
        return unknown(f"{files.name} can be downloaded; the room for it is not known")
    needed = max(sum(model.shards) - disk.present, 0)
    data = {"needed": needed, "free": filesystem.free}
    if needed <= filesystem.free:
        return passed(f"{size(needed)} to download; {size(filesystem.free)} free", data=data, notable=True)
    takes_all = use.weights and not model.parts  # and not a variant, or only some parts
    return flagged(
        f"the model needs {size(needed)}; its cache has {size(filesystem.free)} free",
        certain=use.hub and filesystem.literal and takes_all,
        fault="environment",
        cause=f"The download of {files.name} into {files.cache} would end in 'No space left on device'.",
        fix=MOVE_THE_CACHE,
        data=data,
    )
