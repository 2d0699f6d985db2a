"""The experiment trackers that the job will start: whether each has a key, and whether its server answers."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from preflight.facts.job import Job
from preflight.facts.python import PythonEnv
from preflight.facts.request import Deadline, Options
from preflight.facts.script import Script
from preflight.facts.services import Trackers, TrackerState
from preflight.facts.training import Training
from preflight.files import BadFile, read_text
from preflight.model.settings import HubSettings, is_true
from preflight.plugins import Unavailable, probe

REPORTS_TO_NONE = (5,)  # before this transformers, report_to is every tracker that is installed
# The default server, from which version on [wandb sdk/wandb_settings.py, sdk/lib/urls.py].
WANDB_SERVERS = (((0, 31), "https://api.forge.coreweave.com"), ((0,), "https://api.wandb.ai"))
WANDB_KEYS = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_ANONYMOUS")


class Plan(NamedTuple):
    """What a tracker would do. The reader of one that stays on this machine gives None instead."""

    url: str = ""  # empty where it is not known
    keyed: bool = True


@probe
def trackers(
    training: Training,
    job: Job,
    settings: HubSettings,
    python: PythonEnv,
    script: Script | None,
    options: Options,
    deadline: Deadline,
) -> Trackers:
    if job.node_rank:  # only the first rank logs
        return Trackers()
    own = {tracker.name: tracker for tracker in script.trackers} if script else {}
    named = {*_reported(training, settings), *own}
    urls = {}
    for name, (distributions, read) in READERS.items():
        version = next(filter(None, map(python.version, distributions)), None)
        tracker = own.get(name)
        mode = (tracker and tracker.mode) or training.arguments.get(f"{name}_mode")
        if version is None or not named & {name, "all"} or mode not in (None, "online", "shared"):
            continue
        if name not in own and _switched_off(name, settings):
            continue
        if plan := read(settings, version):
            keyed = plan.keyed or bool(tracker and tracker.has_key) or _may_set_key(name, job, script)
            if keyed or name in named or name != "comet_ml":  # the Trainer passes over a Comet that has no key
                urls[TrackerState(name, implicit=name not in named, keyless=not keyed)] = plan.url if keyed else ""
    return Trackers(_contact(urls, settings, options, deadline))


def _reported(training: Training, settings: HubSettings) -> tuple[str, ...]:
    if training.report_to is not None:
        return training.report_to
    by_default = training.uses_trainer and "report_to" not in training.sources
    return ("all",) if by_default and (settings.transformers or REPORTS_TO_NONE) < REPORTS_TO_NONE else ()


def _switched_off(name: str, settings: HubSettings) -> bool:
    """By a variable that only the Trainer reads [transformers integrations/integration_utils.py]."""
    if name == "wandb":
        return is_true(settings.env.get("WANDB_DISABLED")) and (settings.transformers or ()) < REPORTS_TO_NONE
    return name == "mlflow" and settings.env.get("DISABLE_MLFLOW_INTEGRATION", "").upper() == "TRUE"


def _may_set_key(name: str, job: Job, script: Script | None) -> bool:
    """From a flag, as OpenRLHF's `--use_wandb KEY`, or from the script."""
    if re.search(r"wandb[\w.-]*[ =][\w-]{40}", " ".join(job.program.arguments)) and name == "wandb":
        return True
    if script is None:
        return False
    prefix = name.removesuffix("_ml").upper() + "_"
    keys = (each for each in script.environment if each.startswith(prefix) and each.endswith(("KEY", "TOKEN", "MODE")))
    return "dotenv" in script.imports or any(keys)


def _contact(
    urls: Mapping[TrackerState, str], settings: HubSettings, options: Options, deadline: Deadline
) -> tuple[TrackerState, ...]:
    """No key is sent: any answer but a server's error shows that the way is open."""
    asked = {} if options.offline else {state: url for state, url in urls.items() if url}
    reason = "--offline is set" if options.offline else "its server is not known"
    states = [state._replace(unasked=reason) for state in urls if state not in asked]
    if asked:
        from preflight.web import get_all, host_of

        replies = get_all([*asked.values()], settings.environ, deadline)
        for (state, url), reply in zip(asked.items(), replies, strict=True):
            error = reply.error or (f"HTTP {reply.status}" if reply.status >= 500 or reply.status == 407 else "")
            state = state._replace(host=host_of(url))
            states.append(state._replace(error=error) if reply.tried else state._replace(unasked=error))
    return tuple(states)


def _text(path: Path) -> str:
    with contextlib.suppress(BadFile, Unavailable):
        return read_text(path)
    return ""


def _pairs(*paths: Path) -> dict[str, str]:
    """The `name = value` lines of INI and .env files, in lower case; a later file overrules."""
    lines = (line.partition("=") for path in paths for line in _text(path).splitlines())
    return {name.strip().lower(): value.strip().strip("'\"") for name, equals, value in lines if equals}


def _variables(settings: HubSettings, prefix: str) -> dict[str, str]:
    found = settings.env.items()
    return {name.removeprefix(prefix).lower(): value for name, value in found if name.startswith(prefix) and value}


def _wandb(settings: HubSettings, version: tuple[int, ...]) -> Plan | None:
    env, root = settings.env, settings.expand(settings.env.get("WANDB_DIR", "."))
    everywhere = settings.expand(env.get("WANDB_CONFIG_DIR", "~/.config/wandb")) / "settings"
    values = _pairs(everywhere, root / "wandb/settings", root / ".wandb/settings") | _variables(settings, "WANDB_")
    if values.get("mode") in ("offline", "dryrun", "disabled"):
        return None
    url = values.get("base_url") or next(server for since, server in WANDB_SERVERS if version >= since)
    hosts = {url.partition("://")[2].partition("/")[0], "default"}
    hosts |= {"api.wandb.ai"} if "forge.coreweave.com" in url else set()
    netrc = _text(settings.expand(env.get("NETRC", "~/.netrc"))) or _text(settings.expand("~/_netrc"))
    return Plan(url, bool(any(map(env.get, WANDB_KEYS)) or values.get("api_key") or hosts & {*netrc.split()}))


def _mlflow(settings: HubSettings, version: tuple[int, ...]) -> Plan | None:
    uri = settings.env.get("MLFLOW_TRACKING_URI", "")
    return Plan(f"{uri.rstrip('/')}/health") if uri.startswith(("http://", "https://")) else None


def _comet(settings: HubSettings, version: tuple[int, ...]) -> Plan | None:
    files = (settings.env.get("COMET_CONFIG"), "~/.comet.config", ".comet.config", ".env")
    pairs = _pairs(*(settings.expand(file) for file in files if file))
    values = {name.removeprefix("comet_"): value for name, value in pairs.items()} | _variables(settings, "COMET_")
    if values.get("mode", "").lower() in ("offline", "disabled") or not is_true(values.get("start_online", True)):
        return None
    key = values.get("api_key", "")
    usual = "" if "*" in key else "https://www.comet.com"  # such a key names its own server
    return Plan(values.get("url_override", usual), bool(key))


def _neptune(settings: HubSettings, version: tuple[int, ...]) -> Plan | None:
    local = settings.env.get("NEPTUNE_MODE") in ("offline", "debug")
    return None if local else Plan(keyed=bool(settings.env.get("NEPTUNE_API_TOKEN")))


def _clearml(settings: HubSettings, version: tuple[int, ...]) -> Plan | None:
    env = settings.env
    configured = os.path.exists(settings.expand(env.get("CLEARML_CONFIG_FILE", "~/clearml.conf")))
    plan = Plan(env.get("CLEARML_API_HOST", ""), configured or "CLEARML_API_ACCESS_KEY" in env)
    return None if is_true(env.get("CLEARML_OFFLINE_MODE")) else plan


# By the name in report_to: the distributions that bring it, and its reader.
READERS: dict[str, tuple[tuple[str, ...], Callable[[HubSettings, tuple[int, ...]], Plan | None]]] = {
    "wandb": (("wandb",), _wandb),
    "mlflow": (("mlflow", "mlflow-skinny"), _mlflow),
    "comet_ml": (("comet-ml",), _comet),
    "neptune": (("neptune",), _neptune),
    "clearml": (("clearml",), _clearml),
}
