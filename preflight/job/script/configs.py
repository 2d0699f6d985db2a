"""Signs that a config file, as it is now, is not what the job will get."""

import os

from preflight.job.script.evidence import ScriptEvidence
from preflight.job.script.flow import LibraryCall
from preflight.job.script.values import LibraryObject, options

# Where the Trainer and accelerate keep DeepSpeed's config once they have read it.
LOADED_CONFIGS = ("deepspeed_plugin", "hf_deepspeed_config", "hf_ds_config", "HfDeepSpeedConfig")
COPIES = ("shutil.copy", "shutil.move", "os.rename", "os.replace", "os.symlink")


def edits_deepspeed(evidence: ScriptEvidence) -> bool:
    """Whether it may change DeepSpeed's config after that was loaded."""
    changed = set(evidence.reader.assigned)
    changed |= {call.target.name for call in evidence.calls if call.name in ("update", "pop", "setdefault")}
    return any(holder in name for name in changed for holder in LOADED_CONFIGS)


def written_files(evidence: ScriptEvidence) -> frozenset[str]:
    """The base names of the files that it is seen to write."""
    names = set()
    for call in evidence.calls:
        for path in options(_destination(call)):
            if isinstance(path, LibraryObject):
                path = path.attrs.get("name")
            if isinstance(path, str):
                names.add(os.path.basename(path))
    return frozenset(names)


def _destination(call: LibraryCall) -> object:
    """The path that a call writes to, if any."""
    if call.target.name == "builtins.open" and call.get("mode", 1, "r") not in ("r", "rb", "rt"):
        return call.get("file", 0)
    if call.target.name.startswith(COPIES):
        return call.get("dst", 1)
    if call.name in ("write_text", "write_bytes"):
        return call.target.owner
    if call.name in ("to_json", "to_csv", "to_parquet"):
        return call.get(("path_or_buf", "path"), 0)
    return None
