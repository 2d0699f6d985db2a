"""Each experiment tracker's own variables and files: where it would log to, and whether it has a key."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from preflight.model.settings import HubSettings, is_true
from preflight.system.files import read_if_possible

# The default server, from which version on [wandb sdk/wandb_settings.py, sdk/lib/urls.py].
WANDB_SERVERS = (((0, 31), "https://api.forge.coreweave.com"), ((0,), "https://api.wandb.ai"))
WANDB_KEYS = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_ANONYMOUS")


class Plan(NamedTuple):
    """What a tracker would do. The reader of one that stays on this machine gives None instead."""

    url: str = ""  # empty where it is not known
    keyed: bool = True


def _pairs(*paths: Path) -> dict[str, str]:
    """The `name = value` lines of INI and .env files, in lower case; a later file overrules."""
    lines = (line.partition("=") for path in paths for line in read_if_possible(path).splitlines())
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
    netrc = read_if_possible(settings.expand(env.get("NETRC", "~/.netrc"))) or read_if_possible(
        settings.expand("~/_netrc")
    )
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
