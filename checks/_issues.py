"""Holds the rows of `preflight.knowledge.issues` against a job.

A check that has rows says `known_issues = reporter("its-id")`. The reporter asks for just the facts that those rows
need, so a new row changes no check.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from preflight.core.findings import Finding, flagged, unless_rehearsed
from preflight.core.plugins import Check, Need, needs_of
from preflight.facts.cuda import TorchKernels
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.job import Job
from preflight.facts.nccl import NcclSearch
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.script import Script
from preflight.knowledge import issues
from preflight.knowledge.issues.row import KnownIssue, plain_pip
from preflight.knowledge.versions import release, spell

from . import _features, _library_features
from ._features import FeatureMatch
from ._gpus import judged_gpus, uses_gpus
from ._install import nccl_install, nccl_wheel, pip_install

Facts = Mapping[str, Any]  # by the name that every reader here gives that fact
FEATURES: dict[str, Callable[..., FeatureMatch | None]] = vars(_features) | vars(_library_features)
UNSEEN = ""  # the version of something that may be there; None is for what is not there


def reporter(check_id: str) -> Check[...]:
    """Make the check that reports the known issues of one id."""
    rows = issues.reported_by(check_id)

    def known_issues(**facts: Any) -> Iterator[Finding]:
        findings = [evaluate(issue, facts) for issue in rows]
        applying = [finding for finding in findings if finding]
        offered = set()
        for finding in sorted(applying, key=lambda finding: -finding.status.severity):
            if finding.fix not in offered:  # of issues that one change mends, the worst is reported
                offered.add(finding.fix)
                yield finding

    needs = {}
    for issue in rows:
        for reader in _readers(issue):
            needs.update({need.name: need._replace(optional=True) for need in _needs(reader)})
    return Check(known_issues, check_id, tuple(needs.values()))


def evaluate(issue: KnownIssue, facts: Facts) -> Finding | None:
    """Return the finding of an issue that applies. It is a failure only if every condition surely holds."""
    certain = issue.confirmed and issue.fatal
    found: dict[str, Any] = {}
    for match in _conditions(issue, facts):
        if match is None:
            return None
        certain = certain and match.certain
        found.update(match.found or {})

    cause = f"{issue.detail.format_map(found)} {issue.cause}".lstrip()
    fix = issue.steps(found, functools.partial(_install, facts))
    finding = flagged(issue.summary.format_map(found), certain=certain, cause=cause, fix=fix, fault=issue.fault)
    if issue.rehearsal_disproves:
        return unless_rehearsed(finding)
    return finding


def _conditions(issue: KnownIssue, facts: Facts) -> Iterator[FeatureMatch | None]:
    """Yield a match for each of a row's conditions, or None for one that is not met."""
    script = facts.get("script")
    if script and script.workarounds.intersection(issue.workarounds):
        yield None
    for name in issue.features:
        yield _ask(FEATURES[name], facts)
    for name in issue.unless:
        averted = _ask(FEATURES[name], facts)
        if averted and averted.certain:
            yield None
        else:
            yield FeatureMatch(certain=averted is None)
    for package in issue.versions:
        yield _version_fits(issue, package, facts)
    if issue.gpus is not None:
        yield _gpu_fits(issue.gpus, facts)


def _version_fits(issue: KnownIssue, package: str, facts: Facts) -> FeatureMatch | None:
    if package in OTHER_VERSIONS:
        version = _ask(OTHER_VERSIONS[package], facts)
    else:
        version = _package_version(package, facts.get("python"))
    if version is None or not issue.fits(package, version):
        return None
    if release(version) is None:
        return FeatureMatch(certain=False, found={package: "(version not seen)"})
    return FeatureMatch(certain=True, found={package: version.partition("+")[0]})


def _gpu_fits(wanted: range, facts: Facts) -> FeatureMatch | None:
    gpus, settled = _ask(_usable_gpus, facts) or ([], False)
    for gpu in gpus:
        major, minor = gpu.capability
        if major * 10 + minor in wanted:
            return FeatureMatch(settled, {"gpu": gpu.name, "sm": f"{major}{minor}"})
    return None


def _install(facts: Facts, package: str, wanted: str, *more: str) -> str:
    python, search, torch = facts.get("python"), facts.get("search"), facts.get("torch")
    if python and package != "nccl":
        return pip_install(python, package + wanted, *more)
    if python and search and torch:
        return nccl_install(python, search, nccl_wheel(torch) + wanted)
    return plain_pip(package, wanted, *more)


def _package_version(package: str, python: PythonEnv | None) -> str | None:
    if python is None or python.may_change:
        return UNSEEN
    if package not in python.packages:
        return None
    return python.packages[package].version


# Readers: functions that ask for facts by their types, as the features do.


def _python(python: PythonEnv) -> PythonEnv:
    return python


def _script(script: Script) -> Script:
    return script


def _driver_version(gpus: Gpus) -> str:
    return gpus.driver or UNSEEN


def _nccl_version(search: NcclSearch) -> str | None:
    if search.library is None:
        return None
    return spell(search.library.version)


def _nccl_cuda_version(search: NcclSearch) -> str | None:
    if search.library is None or search.library.cuda is None:
        return None
    return spell(search.library.cuda)


def _torch_cuda_version(torch: Torch) -> str | None:
    if torch.cuda is None:
        return None
    return spell(torch.cuda)


def _usable_gpus(
    gpus: Gpus, kernels: TorchKernels | None, torch: Torch | None, job: Job | None, script: Script | None
) -> tuple[list[Gpu], bool]:
    """Return the job's GPUs, and whether it surely takes each. cuda-stack reports those that torch has no code for."""
    if not uses_gpus(job, script):
        return [], False
    own, settled = judged_gpus(gpus, job, script)
    cuda = torch.cuda if torch else None
    usable = [gpu for gpu in own if gpu.capability and (kernels is None or kernels.native(gpu.capability, cuda))]
    return usable, settled


OTHER_VERSIONS: dict[str, Callable[..., str | None]] = {
    "driver": _driver_version,
    "nccl": _nccl_version,
    "nccl-cuda": _nccl_cuda_version,
    "torch-cuda": _torch_cuda_version,
}


def _readers(issue: KnownIssue) -> list[Callable[..., Any]]:
    """Return every function through which a row sees the job."""
    readers: list[Callable[..., Any]] = [_python, _script]
    readers += [FEATURES[name] for name in issue.features + issue.unless]
    readers += [OTHER_VERSIONS[package] for package in issue.versions if package in OTHER_VERSIONS]
    if issue.gpus is not None:
        readers.append(_usable_gpus)
    return readers


def _ask(reader: Callable[..., Any], facts: Facts) -> Any:
    """Call a reader with its facts. The answer is None if one that it can't do without is missing."""
    arguments = {}
    for need in _needs(reader):
        arguments[need.name] = facts.get(need.name)
        if arguments[need.name] is None and not need.optional:
            return None
    return reader(**arguments)


@functools.cache
def _needs(reader: Callable[..., Any]) -> tuple[Need, ...]:
    return needs_of(reader)
