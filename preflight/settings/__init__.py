"""Our own options: from settings files, then PREFLIGHT_* variables, then flags, the later winning."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from preflight.core.text import closest
from preflight.facts.request import Options
from preflight.settings.table import JOB, SETTINGS


class Misuse(ValueError):
    """Our own options or settings are wrong."""


def variable_of(name: str) -> str:
    """Name the environment variable of a setting."""
    return f"PREFLIGHT_{name.upper()}"


def no_such(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that a name is unknown, and which one may be meant."""
    message = f"there is no {kind} {name!r}."
    if close := closest(name, known):
        message += f" Did you mean {close}?"
    return message


def parse(name: str, value: object, where: str) -> Any:
    """Parse one setting's value. `where` is the flag, variable or key to blame."""
    try:
        return SETTINGS[name].parse(value)
    except ValueError as wanted:
        raise Misuse(f"{where} must be {wanted}, not {value!r}") from None


def parse_all(values: Mapping[str, object], origin: str) -> dict[str, Any]:
    """Parse settings whose keys may have hyphens or underscores."""
    parsed = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in SETTINGS:
            raise Misuse(f"{origin}: {no_such('setting', key, _keys_spelt_like(key))}")
        if value is not None:
            parsed[name] = parse(name, value, f"{origin}: {key}")
    return parsed


def _keys_spelt_like(key: str) -> list[str]:
    if "_" in key:
        return list(SETTINGS)
    return [setting.key for setting in SETTINGS.values()]


def from_variables(env: Mapping[str, str]) -> dict[str, Any]:
    """Parse our variables. Other PREFLIGHT_* names are left alone: Kubernetes makes them for a service of that name."""
    values = {}
    for name in SETTINGS:
        variable = variable_of(name)
        if env.get(variable):
            values[name] = parse(name, env[variable], variable)
    return values


def options_from(values: Mapping[str, Any], job_defaults: Mapping[str, Any] | None = None) -> Options:
    """Make the fact that probes and checks see of parsed settings."""
    own = {field.name: values[field.name] for field in fields(Options) if field.name in values}
    job = {name: value for name, value in values.items() if SETTINGS[name].group == JOB}
    return Options(**own, job=job, job_defaults=job_defaults or {})
