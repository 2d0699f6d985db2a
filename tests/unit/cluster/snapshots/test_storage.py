import json

import jsonschema
import pytest

from preflight.cluster.codec import encode
from preflight.cluster.snapshots.storage import FACTS, load, restore
from preflight.core.plugins import Unavailable
from preflight.facts.gpus import Driver
from preflight.facts.host import Host
from preflight.facts.node import SharedMemory
from preflight.system.files import BadFile
from tests.support.running import ROOT
from tests.support.snapshots import STORED, node
from tools.snapshot_schema import snapshot_schema

SCHEMA = json.loads((ROOT / "docs/schemas/snapshot.json").read_text())


def holds(whole, part):
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_the_first_format_opens_with_nothing_lost():
    stored, snapshot = node(), load(STORED)
    jsonschema.validate(stored, SCHEMA)
    for name, data in stored["facts"].items():
        assert holds(encode(snapshot.known(FACTS[name])), data), f"a field of {name} was renamed or removed"


def test_the_stored_facts_keep_their_names():
    stored = node()
    assert FACTS.keys() == stored["facts"].keys() | stored["gaps"].keys()
    assert encode(load(STORED).stored).keys() == stored.keys()


def test_what_another_release_wrote_is_ignored_or_unknown():
    data = node(later={"a": 1}, driver__later=1, host__container="jail")
    del data["facts"]["shm"]
    snapshot = restore(data)
    assert len(snapshot.known(Driver).gpus.devices) == 8
    assert isinstance(snapshot.facts[SharedMemory], Unavailable)
    assert "host.container is 'jail'" in snapshot.facts[Host].reason


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_snapshot_that_came_through_windows_opens(tmp_path, encoding):
    (tmp_path / "n.json").write_text(STORED.read_text(), encoding=encoding, newline="\r\n")
    assert load(tmp_path / "n.json").known(Driver) == load(STORED).known(Driver)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (STORED.read_text()[:500], "is not valid JSON"),
        ('{"schema": 1, "findings": []}', "is not a snapshot"),
        ("[" * 100_000, "is not a snapshot"),
        (json.dumps(node() | {"schema": 2}), "has schema 2.*upgrade"),
        (json.dumps(node(memory__total="1 TB")), "memory.total should be a whole number, not '1 TB'"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, text, message):
    (tmp_path / "n.json").write_text(text)
    with pytest.raises(BadFile, match=message):
        load(tmp_path / "n.json")


def test_the_published_schema_is_that_of_the_facts():
    assert snapshot_schema() == SCHEMA
