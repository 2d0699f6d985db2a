"""Under --live each check runs once, and only those that need the rehearsal wait for it."""

from dataclasses import dataclass

from preflight import Command, Environ, Options, check, failed, passed, probe
from preflight.catalog import Catalog
from preflight.core.findings import unless_rehearsed
from preflight.engine import Engine
from preflight.facts.rehearsal import Rehearsal
from preflight.facts.request import LocalBlockers
from preflight.inspection import Inspection
from tests.support.judging import rehearsal


@dataclass
class Measured:
    ranks: int


def test_each_check_runs_once_and_in_its_round():
    calls = []

    @probe
    def rehearse(blockers: LocalBlockers) -> Rehearsal:
        calls.append(f"rehearsal, told of {blockers.blockers[0].check}")
        return rehearsal()

    @probe
    def measured(rehearsal: Rehearsal | None) -> Measured:
        return Measured(rehearsal.world_size)

    @check("observes")
    def observes(measured: Measured):
        calls.append("observes")
        yield passed(f"{measured.ranks} ranks")

    @check("predicts")
    def predicts():
        calls.append("predicts")
        yield unless_rehearsed(failed("no room", fix="make room"))

    catalog = Catalog()
    for member in (rehearse, measured, observes, predicts):
        catalog.add(member)
    engine = Engine(catalog, {}, timeout=60)
    report = Inspection(Command(words=()), Environ(), Options(live=True), catalog, engine).report()
    assert calls == ["predicts", "rehearsal, told of predicts", "observes"]
    assert [finding.summary for finding in report.findings] == ["the rehearsal passed", "4 ranks"]
