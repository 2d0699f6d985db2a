"""Makes uploads to the Hub seem to succeed, so that the script goes on. The sandbox would refuse them anyway."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from typing import Any

from . import events
from .patching import after_import, wrap

UPLOADS = ("upload_file", "upload_folder", "upload_large_folder", "create_commit", "create_branch", "create_tag")
# What gathers files and uploads them, by module and class.
PUSHERS = (
    ("transformers.utils.hub", "PushToHubMixin"),
    ("datasets.arrow_dataset", "Dataset"),
    ("datasets.dataset_dict", "DatasetDict"),
    ("huggingface_hub.repocard", "RepoCard"),
)


def install() -> None:
    after_import("huggingface_hub.hf_api", _patch_hub)
    after_import("huggingface_hub._login", lambda module: wrap(module, "login", _skip))
    for module_name, class_name in PUSHERS:
        _skip_pushes(module_name, class_name)


def _skip_pushes(module_name: str, class_name: str) -> None:
    after_import(module_name, lambda module: wrap(getattr(module, class_name), "push_to_hub", _skip))


def _patch_hub(module: Any) -> None:
    def create_repo(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _skip(original)
        name = str(kwargs.get("repo_id") or next(each for each in args if isinstance(each, str)))
        return module.RepoUrl(name if "/" in name else f"user/{name}")

    for owner in (module, module.HfApi):  # the module's functions are bound to an instance already
        wrap(owner, "create_repo", create_repo)
        wrap(owner, "whoami", lambda *args, **kwargs: {"name": "user", "orgs": []})
        for name in UPLOADS:
            wrap(owner, name, _skip)


def _skip(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    events.not_tried("uploads to the Hub")
    if not kwargs.get("run_as_future"):
        return None
    finished: concurrent.futures.Future[None] = concurrent.futures.Future()
    finished.set_result(None)
    return finished
