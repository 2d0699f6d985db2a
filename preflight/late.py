"""Runs the checks that start processes or meet other nodes, once all that only reads has been judged.

The smoke run alone comes first, since what it sees bears on the others. This module loads only when one of them
is asked for.
"""

import time
from typing import TYPE_CHECKING

from preflight.core.findings import Finding, Status
from preflight.core.plugins import Check, NotApplicable
from preflight.facts.job import Job
from preflight.facts.peers import Peers, Vote
from preflight.facts.rehearsal import Rehearsal
from preflight.facts.request import LATE_CHECKS, LIVE_TIMEOUT, SMOKE_TIMEOUT, TIMEOUT, LocalBlockers
from preflight.probes.peers import AFTER_GATHERING, PeerSession

if TYPE_CHECKING:
    from preflight.inspection import Inspection

PEERS_TIMEOUT = 600.0  # for a job whose own was not read
# What each late check observes. Any other check that needs one of these facts, even through a probe, waits for it.
LATE_FACTS: dict[str, tuple[type, ...]] = {"peers": (PeerSession, Peers), "collective": (Rehearsal,)}


def judge_in_rounds(inspection: "Inspection", checks: list[Check[...]]) -> list[Finding]:
    """Run each check once: first those that only read, then those that need a late fact, and last the vote."""
    if "smoke" in inspection.options.late_checks:
        _try_job(inspection)
    late_facts = _admit_late_facts(inspection)
    early, late, voting = [], [], []
    for check in checks:
        facts = inspection.catalog.facts_behind(check)
        if Vote in facts:
            voting.append(check)
        elif facts & late_facts:
            late.append(check)
        else:
            early.append(check)

    findings = inspection.judge(early)
    _begin_round(inspection, findings)
    findings += inspection.judge(late)
    inspection.rehearsal = inspection.engine.known(Rehearsal)

    session = inspection.engine.known(PeerSession)
    if session and session.meeting:
        _begin_round(inspection, findings + inspection.unjudged())
        findings += [finding for finding in inspection.judge(voting) if finding.status is not Status.SKIP]
    return findings


def _try_job(inspection: "Inspection") -> None:
    from preflight.smoking import smoke_first

    smoke_first(inspection)
    inspection.engine.allow(TIMEOUT)


def _admit_late_facts(inspection: "Inspection") -> set[type]:
    """Return the late facts that were asked for, and keep the others from being read."""
    asked = inspection.options.late_checks
    admitted: set[type] = set()
    for id, facts in LATE_FACTS.items():
        if id in asked:
            admitted.update(facts)
            continue
        for fact in facts:
            inspection.engine.give(fact, NotApplicable(f"pass --{LATE_CHECKS[id]}"))
    return admitted


def _begin_round(inspection: "Inspection", findings: list[Finding]) -> None:
    """Say what stops this node so far, and give the next checks all the time that is left."""
    settled = inspection.safe(inspection.settle(findings))
    blockers = tuple(finding for finding in settled if inspection.options.stops(finding))
    inspection.engine.give(LocalBlockers, LocalBlockers(blockers))
    left = _whole_timeout(inspection) - (time.monotonic() - inspection.started)
    inspection.engine.allow(max(left, 1.0))


def _whole_timeout(inspection: "Inspection") -> float:
    options = inspection.options
    if options.timeout:
        return options.timeout
    seconds = 0.0
    if options.peers:
        job = inspection.engine.known(Job)
        seconds += job.rendezvous_timeout if job else PEERS_TIMEOUT
        seconds += AFTER_GATHERING
    if options.smoke:
        seconds += SMOKE_TIMEOUT
    if options.live:
        seconds += LIVE_TIMEOUT
    return seconds
