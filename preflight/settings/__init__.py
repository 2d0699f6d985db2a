"""Our own options: from settings files, then PREFLIGHT_* variables, then flags, the later winning."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from preflight.core.text import closest
from preflight.facts.request import Options
from preflight.settings.table import JOB, SETTINGS

PREFIX = "PREFLIGHT_"


class Misuse(ValueError):
    """Our own options or settings are wrong."""


def no_such(kind: str, name: str, known: Iterable[str]) -> str:
    close = closest(name, known)
    return f"there is no {kind} {name!r}." + (f" Did you mean {close}?" if close else "")


def parse(name: str, value: object, where: str) -> Any:
    try:
        return SETTINGS[name].parse(value)
    except ValueError as wanted:
        raise Misuse(f"{where} must be {wanted}, not {value!r}") from None


def parse_all(values: Mapping[str, object], origin: str) -> dict[str, Any]:
    """Keys may have hyphens or underscores."""
    parsed = {}
    for key, value in values.items():
        if (name := key.replace("-", "_")) not in SETTINGS:
            known = (each if "_" in key else each.replace("_", "-") for each in SETTINGS)
            raise Misuse(f"{origin}: {no_such('setting', key, known)}")
        if value is not None:
            parsed[name] = parse(name, value, f"{origin}: {key}")
    return parsed


def from_variables(env: Mapping[str, str]) -> dict[str, Any]:
    """Other PREFLIGHT_* names are left alone: Kubernetes, for one, makes them for a service of that name."""
    given = {name: PREFIX + name.upper() for name in SETTINGS if env.get(PREFIX + name.upper())}
    return {name: parse(name, env[variable], variable) for name, variable in given.items()}


def options_from(values: Mapping[str, Any], job_defaults: Mapping[str, Any] | None = None) -> Options:
    own = {field.name: values[field.name] for field in fields(Options) if field.name in values}
    job = {name: value for name, value in values.items() if SETTINGS[name].group == JOB}
    return Options(**own, job=job, job_defaults=job_defaults or {})
