"""Each experiment tracker's own variables and files: where it would log to, and whether it has a key."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from preflight.facts.python import PythonEnv
from preflight.knowledge import versions
from preflight.model.settings import HubSettings, is_true
from preflight.system.files import read_if_possible

# Its default servers [wandb sdk/wandb_settings.py, sdk/lib/urls.py].
OLD_WANDB_SERVER = "https://api.wandb.ai"
NEW_WANDB_SERVER = "https://api.forge.coreweave.com"
WANDB_KEYS = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_ANONYMOUS")


class TrackerDestination(NamedTuple):
    """Where a tracker would log to. The reader of one that stays on this machine gives None instead."""

    url: str = ""  # empty where it is not known
    has_key: bool = True


def _pairs(*paths: Path) -> dict[str, str]:
    """Read the `name = value` lines of INI and .env files, with names in lower case. A later file overrules."""
    pairs = {}
    for path in paths:
        for line in read_if_possible(path).splitlines():
            name, equals, value = line.partition("=")
            if equals:
                pairs[name.strip().lower()] = value.strip().strip("'\"")
    return pairs


def _variables(settings: HubSettings, prefix: str) -> dict[str, str]:
    """Return the variables with this prefix, named as the tracker's files name them."""
    own = {}
    for name, value in settings.env.items():
        if name.startswith(prefix) and value:
            own[name.removeprefix(prefix).lower()] = value
    return own


def _wandb(settings: HubSettings, python: PythonEnv) -> TrackerDestination | None:
    env = settings.env
    root = settings.expand(env.get("WANDB_DIR", "."))
    everywhere = settings.expand(env.get("WANDB_CONFIG_DIR", "~/.config/wandb")) / "settings"
    values = _pairs(everywhere, root / "wandb/settings", root / ".wandb/settings") | _variables(settings, "WANDB_")
    if values.get("mode") in ("offline", "dryrun", "disabled"):
        return None
    default_url = NEW_WANDB_SERVER if versions.WANDB_SERVER_IS_COREWEAVE.holds_for(python) else OLD_WANDB_SERVER
    url = values.get("base_url") or default_url
    key_is_set = any(env.get(name) for name in WANDB_KEYS) or bool(values.get("api_key"))
    return TrackerDestination(url, has_key=key_is_set or _has_wandb_login(url, settings))


def _has_wandb_login(url: str, settings: HubSettings) -> bool:
    hosts = {url.partition("://")[2].partition("/")[0], "default"}
    if "forge.coreweave.com" in url:  # a login to the old server counts
        hosts.add("api.wandb.ai")
    netrc = read_if_possible(settings.expand(settings.env.get("NETRC", "~/.netrc")))
    if not netrc:
        netrc = read_if_possible(settings.expand("~/_netrc"))
    return not hosts.isdisjoint(netrc.split())


def _mlflow(settings: HubSettings, python: PythonEnv) -> TrackerDestination | None:
    uri = settings.env.get("MLFLOW_TRACKING_URI", "")
    if not uri.startswith(("http://", "https://")):
        return None
    return TrackerDestination(f"{uri.rstrip('/')}/health")


def _comet(settings: HubSettings, python: PythonEnv) -> TrackerDestination | None:
    files = (settings.env.get("COMET_CONFIG"), "~/.comet.config", ".comet.config", ".env")
    pairs = _pairs(*(settings.expand(file) for file in files if file))
    values = {name.removeprefix("comet_"): value for name, value in pairs.items()}
    values |= _variables(settings, "COMET_")
    starts_online = is_true(values.get("start_online", True))
    if not starts_online or values.get("mode", "").lower() in ("offline", "disabled"):
        return None
    key = values.get("api_key", "")
    default_url = "https://www.comet.com"
    if "*" in key:  # such a key names its own server
        default_url = ""
    return TrackerDestination(values.get("url_override", default_url), has_key=bool(key))


def _neptune(settings: HubSettings, python: PythonEnv) -> TrackerDestination | None:
    if settings.env.get("NEPTUNE_MODE") in ("offline", "debug"):
        return None
    return TrackerDestination(has_key=bool(settings.env.get("NEPTUNE_API_TOKEN")))


def _clearml(settings: HubSettings, python: PythonEnv) -> TrackerDestination | None:
    env = settings.env
    if is_true(env.get("CLEARML_OFFLINE_MODE")):
        return None
    configured = os.path.exists(settings.expand(env.get("CLEARML_CONFIG_FILE", "~/clearml.conf")))
    return TrackerDestination(env.get("CLEARML_API_HOST", ""), has_key=configured or "CLEARML_API_ACCESS_KEY" in env)


Reader = Callable[[HubSettings, PythonEnv], TrackerDestination | None]

# By the name in report_to: the distributions that bring it, and its reader.
READERS: dict[str, tuple[tuple[str, ...], Reader]] = {
    "wandb": (("wandb",), _wandb),
    "mlflow": (("mlflow", "mlflow-skinny"), _mlflow),
    "comet_ml": (("comet-ml",), _comet),
    "neptune": (("neptune",), _neptune),
    "clearml": (("clearml",), _clearml),
}
