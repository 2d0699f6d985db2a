"""Which hosts and devices the deepspeed command chooses [launcher/runner.py, 0.9 to 0.20]."""

from collections.abc import Mapping
from typing import Any

from preflight.core.text import listing, quote, shorten
from preflight.job.context import Context, Refused
from preflight.job.launchers.deepspeed_files import MOST_SLOTS, Slots
from preflight.knowledge import versions


def overruling_flag(values: Mapping[str, Any]) -> str | None:
    """The first flag for which deepspeed throws CUDA_VISIBLE_DEVICES away."""
    if values.get("include"):
        return "--include"
    if values.get("exclude"):
        return "--exclude"
    if values.get("num_gpus", 0) >= 1:
        return "--num_gpus"
    if values.get("num_nodes", 0) >= 2:
        return "--num_nodes"
    return None


def inclusion_filter(values: Mapping[str, Any], devices: str) -> str:
    """The --include that applies: the user's, or the one that deepspeed makes of CUDA_VISIBLE_DEVICES."""
    include: str = values.get("include", "")
    exclude = values.get("exclude")
    if include:
        chooser, chosen = "--include", include
    elif exclude:
        chooser, chosen = "--exclude", exclude
    else:
        chooser, chosen = "CUDA_VISIBLE_DEVICES", devices
    if devices and not overruling_flag(values):
        include = f"localhost:{devices}"

    counts = [name for name in ("num_gpus", "num_nodes") if values.get(name, -1) >= 0]
    if counts and (include or exclude):
        raise Refused(
            f"--{counts[0]} and {chooser} exclude each other",
            cause="The launcher exits at once.",
            fix=f"Keep only one of them:\n  {chooser}={quote(chosen)}\n  # remove --{counts[0]}",
        )
    if include and exclude:
        fix = f"Keep only one of them:\n  --include {quote(include)}\n  # remove --exclude"
        raise Refused("--include and --exclude exclude each other", fix=fix)
    return include


def choose(listed: Slots, include: str, values: Mapping[str, Any], context: Context) -> Slots:
    """The hosts and devices that get a rank, out of the hostfile's or else this machine's."""
    nodes = values.get("num_nodes", 0)
    if not listed and nodes > 1:
        raise Refused(
            f"--num_nodes {nodes} without a hostfile",
            cause="The launcher exits at once: it has no other host to use.",
            fix="Name a file with a line 'HOST slots=8' for each:\n  --hostfile FILE",
        )
    pool = listed or {"localhost": list(range(context.visible_gpus() or 0))}
    if include:
        pool = _included(pool, include, context)
    elif values.get("exclude"):
        pool = _not_excluded(pool, values["exclude"])
    if nodes > 0:
        pool = dict(list(pool.items())[:nodes])
    gpus = min(values.get("num_gpus", 0), MOST_SLOTS)
    if gpus > 0:
        return {host: list(range(gpus)) for host in pool}
    return pool


def _included(pool: Slots, text: str, context: Context) -> Slots:
    named = _read_filter("--include", text, pool)
    takes_any_slot = versions.DEEPSPEED_TAKES_ANY_SLOT.holds_for(context.python)
    needs_slots = takes_any_slot and not versions.DEEPSPEED_CHECKS_SLOTS_AGAIN.holds_for(context.python)
    chosen = {}
    for host, slots in pool.items():
        if named.get(host):
            chosen[host] = sorted(set(named[host]))  # devices that don't exist are gpu-count's to report
        elif host in named and not needs_slots:
            chosen[host] = slots
    if not chosen:
        cause = "In this version of deepspeed, a host without a list of devices selects none."
        raise Refused("--include leaves no device", cause=cause, fix=f"List them:\n  --include {_example(pool)}")
    return chosen


def _not_excluded(pool: Slots, text: str) -> Slots:
    named = _read_filter("--exclude", text, pool)
    chosen = {}
    for host, slots in pool.items():
        unwanted = set(named.get(host, ()))
        if slots and not unwanted <= set(slots):
            raise Refused(f"--exclude names a device that {host} lacks", fix=f"Name only 0 to {len(slots) - 1}.")
        whole_host_goes = host in named and (not unwanted or unwanted == set(slots))
        if not whole_host_goes:
            chosen[host] = [slot for slot in slots if slot not in unwanted]
    if not chosen:
        fix = f"List those to use:\n  --include {_example(pool)}\n  # remove --exclude"
        raise Refused("--exclude leaves no device", fix=fix)
    return chosen


def _read_filter(flag: str, text: str, pool: Slots) -> Slots:
    """The hosts and devices that a filter such as a:0,1@b names."""
    named: Slots = {}
    for entry in text.split("@"):
        host, colon, slots = entry.partition(":")
        named.setdefault(host, [])
        try:
            if colon:
                named[host] += [int(slot) for slot in slots.split(",")]
        except ValueError:
            raise Refused(
                f"deepspeed can't read the devices {shorten(slots, 30)!r}",
                cause=f"In {flag} and in CUDA_VISIBLE_DEVICES it takes only whole numbers.",
                fix="Name them by index:\n  --include localhost:0,1",
            ) from None
        if host not in pool:
            raise Refused(
                f"{flag} names {host!r}, which is not a known host",
                cause=f"The launcher knows only {listing(pool, 4)}.",
                fix=f"Put the host before the devices:\n  {flag} {_example(pool)}",
            )
    return named


def _example(pool: Slots) -> str:
    return f"{quote(next(iter(pool)))}:0,1"
