"""The model's files and the data are there and whole."""

from collections.abc import Iterator, Sequence

from preflight.core.findings import Finding, failed, flagged, passed, skipped, unknown, warned
from preflight.core.plugins import check
from preflight.core.text import count, listing, quote, size
from preflight.facts.disk import DataFiles
from preflight.facts.model import Damage, HubAnswer, ModelFiles, ModelUse

RELATIVE_PATHS = "A relative path counts from the folder that you launch in."


@check("model-files")
def model_files(files: ModelFiles, use: ModelUse, answer: HubAnswer | None) -> Iterator[Finding]:
    """The model's files and the data are there and whole."""
    to_fetch = [each for each in files.damage if files.download and each.kind in ("missing", "no-weights")]
    damage = [each for each in files.damage if each not in to_fetch]
    hub_has_it = bool(answer and answer.outcome == "available")
    if damage:
        yield _damaged(damage, files, use)
    elif to_fetch and not hub_has_it and not use.described:
        yield _unfinished(to_fetch, files, use, answer)
    elif files.download:
        yield skipped(f"{files.name} is yet to be downloaded")
    elif files.unread:
        yield unknown(files.unread[0])
    elif files.model is None or files.model.folder is None:
        yield skipped(f"{files.name} is only a description of the model")
    elif files.lookalike and use.weights:  # otherwise the script may expand it
        yield warned(
            f"the shell left {files.name} as it is",
            cause="The loader expands neither ~ nor variables, so it would take this for a name on the Hub.",
            fix=f"Give the whole path:\n  {quote(files.lookalike)}",
        )
    elif use.tokenizer and not files.tokenizer and not files.cache:
        yield failed(
            f"{files.name} has no tokenizer",
            cause="The script loads its tokenizer from there, and would get an error or one with no vocabulary.",
            fix=f"Copy the original model's tokenizer files into {quote(files.model.folder)}.",
        )
    else:
        shards = files.model.shards
        yield passed(
            f"{count(len(shards), 'weight file')} of {size(sum(shards))}, none cut short",
            data={"folder": str(files.model.folder), "shards": len(shards), "size": sum(shards)},
            notes=() if files.tokenizer else ("no tokenizer is there; the script is not seen to need one from there",),
        )


def _damaged(damage: Sequence[Damage], files: ModelFiles, use: ModelUse) -> Finding:
    """Report the first fault, and name the others."""
    first = damage[0]
    concerns_folder = first.kind in ("absent", "no-weights")
    subject = files.name if concerns_folder else first.path.name
    summary = f"{subject} {first.detail}"
    if first.kind == "absent" and use.moves:
        return _maybe_elsewhere(subject)
    may_be_unused = not use.weights and (use.described or first.kind == "no-weights")
    if concerns_folder and may_be_unused:
        return unknown(summary, cause="The job is not seen to load weights from there.")
    certain = any(_surely_read(each, use) for each in damage) and not _in_parts(files)
    cause = "Every rank would stop in from_pretrained." if certain else "If the job loads it, every rank would stop."
    if files.adapter and first.path.parent != files.adapter:
        cause += f" {files.name} is the base model of the adapter in {files.adapter}."
    cause += _also_at_fault([each.path.name for each in damage[1:]])
    data = {"files": [{"path": str(each.path), "kind": each.kind} for each in damage]}
    return flagged(summary, certain=certain, cause=cause, fix=_fix_for(damage, files, use), data=data)


def _maybe_elsewhere(name: str) -> Finding:
    cause = "The job changes its folder, so the path may be right from there. An absolute one would settle it."
    return unknown(f"{name} is not found from here", cause=cause)


def _also_at_fault(names: Sequence[str]) -> str:
    if not names:
        return ""
    return f" Also at fault: {listing(names, 3)}."


def _in_parts(files: ModelFiles) -> bool:
    """Whether this is a diffusers model, any part or variant of which a script may replace."""
    return bool(files.model and files.model.parts)


def _surely_read(damage: Damage, use: ModelUse) -> bool:
    """Whether the job surely meets this fault. A config or tokenizer may come from elsewhere; a download may end."""
    name = damage.path.name
    if name == "config.json":
        return use.config
    if damage.kind == "lfs" and not name.endswith((".safetensors", ".bin", "config.json", "index.json")):
        return use.tokenizer
    return use.weights and damage.kind != "unfinished"


def _fix_for(damage: Sequence[Damage], files: ModelFiles, use: ModelUse) -> str:
    first = damage[0]
    if first.kind in ("absent", "no-weights") and files.lookalike:
        return f"Did you mean this folder?\n  {quote(files.lookalike)}"
    if first.kind == "no-weights":
        return "Name the folder that holds config.json and the weights, as save_pretrained writes them."
    if files.cache and first.kind != "forbidden":
        part = ""
        if files.model and files.model.parts and first.path.parent != files.model.folder:
            part = f"{first.path.parent.name}/"
        names = [part + each.path.name for each in damage if each.path.parent == first.path.parent]
        return f"Download it again:\n  {files.download_command(use.tool, *names)} --force-download"
    return _usual_fix(first)


def _usual_fix(damage: Damage) -> str:
    folder = quote(damage.path.parent)
    fixes = {
        "absent": f"Correct the path. {RELATIVE_PATHS}",
        "lfs": f"It was cloned without git-lfs. Install that, then:\n  git -C {folder} lfs pull",
        "forbidden": f"Ask its owner to run:\n  chmod -R a+rX {folder}",
        "unfinished": "Let the download end, or start it again.",
    }
    return fixes.get(damage.kind, f"Copy or download it again, after looking for a full disk:\n  df -h {folder}")


def _unfinished(lacking: Sequence[Damage], files: ModelFiles, use: ModelUse, answer: HubAnswer | None) -> Finding:
    """Judge a cache that lacks files which the Hub may not supply."""
    offline = bool(answer and answer.outcome == "offline")
    names = listing(("the weights" if each.kind == "no-weights" else each.path.name for each in lacking), 3)
    if not use.weights and any(each.kind == "no-weights" for each in lacking):
        return unknown(f"the cache has no usual weights of {files.name}; the job may load other files")
    if answer and answer.outcome == "unasked":
        return unknown(f"the cache lacks {names}, which the job would fetch; the Hub was not asked: {answer.detail}")
    obstacle = "the job is offline" if offline else "the Hub may not supply that"
    return flagged(
        f"the download of {files.name} is unfinished",
        certain=offline and use.hub and use.weights and not _in_parts(files),
        fault="environment",
        cause=f"The cache lacks {names}, and {obstacle}.",
        fix=f"Finish it where the Hub can be reached:\n  HF_HUB_OFFLINE=0 {files.download_command(use.tool)}",
    )


@check("model-files")
def data_files(data: DataFiles) -> Iterator[Finding]:
    if data.damage:
        yield _damaged_data(data.damage, certain=True)
    if data.doubtful:
        yield _damaged_data(data.doubtful, certain=False)
    if data.elsewhere:
        yield _maybe_elsewhere(data.elsewhere[0])
    if data.found:
        yield passed(f"{count(len(data.found), 'data file')} found")


def _damaged_data(faults: Sequence[Damage], certain: bool) -> Finding:
    first, *others = faults
    cause = f"The job would stop when it reads its data from {first.path}."
    cause += _also_at_fault([str(each.path) for each in others])
    return flagged(f"{first.path.name} {first.detail}", certain=certain, cause=cause, fix=_usual_fix(first))
