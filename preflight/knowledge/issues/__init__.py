"""The known issues, a row each.

To add one, add a `KnownIssue` to the module of the package that is at fault; a new module also goes into `MODULES`.
If the row needs something of the job that no feature tells yet, add a function to checks/_features.py.

Before a launch, checks/_issues.py holds the rows against the job. After a crash, `find_by_error` finds them.
"""

import re
from collections.abc import Mapping

from preflight.knowledge.issues import (
    deepspeed,
    flash_attention,
    kernels,
    libraries,
    nccl,
    peft,
    scripts,
    transformers,
    trl,
)
from preflight.knowledge.issues.row import KnownIssue
from preflight.knowledge.versions import release

MODULES = (deepspeed, flash_attention, kernels, libraries, nccl, peft, scripts, transformers, trl)
ISSUES: tuple[KnownIssue, ...] = tuple(issue for module in MODULES for issue in module.ISSUES)
WORKAROUNDS = frozenset(word for issue in ISSUES for word in issue.workarounds)


def reported_by(check: str) -> list[KnownIssue]:
    """Return the rows of one check."""
    return [issue for issue in ISSUES if issue.check == check]


def find_by_error(text: str, versions: Mapping[str, str] | None = None) -> list[KnownIssue]:
    """Return the rows that give this error, but for those which the versions that are known rule out.

    An error that other faults give too points at a row only if all the row's versions are known.
    Each row's `cause` and `steps()` are the advice.
    """
    known = {package: version for package, version in (versions or {}).items() if release(version)}
    found = []
    for issue in ISSUES:
        if not issue.error or not re.search(issue.error, text):
            continue
        seen = [package for package in issue.versions if package in known]
        if issue.error_is_common and (not seen or len(seen) < len(issue.versions)):
            continue
        if all(issue.fits(package, known[package]) for package in seen):
            found.append(issue)
    return found
