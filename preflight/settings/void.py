"""Options that have no effect beside another one."""

from collections.abc import Container, Iterator

from preflight.core.findings import Status
from preflight.facts.request import LATE_CHECKS, Options
from preflight.settings.table import SETTINGS

# The options that one check alone heeds, each with that check.
HEEDED_BY = {
    "expect_gpus": "gpu-count",
    "expect_driver": "gpu-health",
    "expect_ib_ports": "infiniband",
    **{option: id for id, option in LATE_CHECKS.items()},
}


def void_options(options: Options, typed: Container[str], nagios_exit: bool = False) -> Iterator[str]:
    """Say which options another makes void.

    A standing setting is expected to lapse when its check is left out, so that is said only of those in `typed`.
    """
    if options.fail_on is not Status.FAIL:
        if options.fault:
            yield f"--fail-on {options.fail_on} has no effect under --fault node; --strict IDS makes warnings count"
        elif nagios_exit:
            yield f"--fail-on {options.fail_on} has no effect under --format nagios, which has its own exit codes"
    for id in options.strict:
        if id in options.warn_only:
            yield f"--strict {id} has no effect, since --warn-only names it too"

    for name in ("only", "strict", "warn_only"):
        for id in getattr(options, name):
            if name in typed and not options.wants(id):
                yield f"{SETTINGS[name].flag} {id} has no effect, since {_what_leaves_out(id, options)} leaves it out"
    for name, id in HEEDED_BY.items():
        if name in typed and getattr(options, name) and not options.wants(id):
            yield f"{SETTINGS[name].flag} has no effect, since {_what_leaves_out(id, options)} leaves {id} out"


def _what_leaves_out(id: str, options: Options) -> str:
    return "--skip" if id in options.skip else "--only"
