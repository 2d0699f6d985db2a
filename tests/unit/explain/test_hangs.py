"""Flight-recorder dumps, written here in torch's layout."""

import json
import os
import pickle
import random

import pytest

from preflight.explain import explain_text
from preflight.explain.dumps import dumps_in, read_dump
from preflight.explain.hangs import explain_hang, with_dumps
from preflight.explain.sources import UnreadableLog
from tests.support.logs import OOM, TIMEOUT

GROUPS = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3], "3": [1, 2]}


def call(group, number, operation="all_reduce", state="scheduled", size=8):
    return {
        "process_group": (group, "test"),
        "pg_id": int(group),
        "collective_seq_id": number,
        "profiling_name": f"nccl:{operation}",
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "time_created_ns": number,
        "is_p2p": operation == "recv",
        "state": state,
    }


DONE = call("0", 8, state="completed")


def content(calls, status=None):
    return {
        "entries": calls,
        "pg_config": {name: {"ranks": str(ranks)} for name, ranks in GROUPS.items()},
        "pg_status": {name: {"last_enqueued_collective": last} for name, last in (status or {}).items()},
    }


def dumped(folder, *ranks):
    for rank, calls in enumerate(ranks):
        if calls is not None:
            data = calls if isinstance(calls, dict) else content([DONE, *calls])
            (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(data, protocol=2))
    return [read_dump(path) for path in dumps_in(folder)]


NINTH = [call("0", 9)]


@pytest.mark.parametrize(
    ("ranks", "cause", "absent"),
    [
        ([NINTH, NINTH, [], NINTH], "collective-timeout", (2,)),
        ([NINTH, [], [], []], "collective-timeout", (1, 2, 3)),
        ([NINTH, NINTH, NINTH, None], "collective-timeout", (3,)),
        ([NINTH, [], None, None], "collective-timeout", (1,)),  # the other node's dumps were not passed
        ([NINTH, NINTH, [call("2", 5)], []], "collective-timeout", (3,)),  # rank 2 is late only for waiting
        ([NINTH, NINTH, [call("3", 0, "recv")], []], "collective-timeout", (3,)),
        ([NINTH, NINTH, content([], {"0": 9}), content([], {"0": 8})], "collective-timeout", (3,)),
        ([NINTH, NINTH, NINTH, [call("0", 9, "broadcast")]], "ranks-differ", ()),
        ([NINTH, NINTH, NINTH, [call("0", 9, size=4)]], "ranks-differ", ()),
        ([NINTH, [call("1", 5)], NINTH, NINTH], "ranks-differ", ()),
        ([[call("0", 9, "all_to_all", size=size)] for size in range(4)], "unknown", ()),
        ([[], [], [], []], "unknown", ()),
    ],
)
def test_who_is_waited_for(tmp_path, ranks, cause, absent):
    found = explain_hang(dumped(tmp_path, *ranks))
    assert (found.cause, found.absent_ranks) == (cause, absent)


def test_dumps_correct_a_timeout_but_not_an_error(tmp_path):
    dumps = dumped(tmp_path, NINTH, NINTH, [], NINTH)
    assert (explain_text(TIMEOUT).rank, with_dumps(explain_text(TIMEOUT), dumps).rank) == (1, 2)
    found = with_dumps(explain_text(OOM + TIMEOUT), dumps)
    assert (found.cause, found.absent_ranks) == ("gpu-oom", (2,))


def test_json_reads_as_the_pickle_does(tmp_path):
    (tmp_path / "trace_0.json").write_text(json.dumps(content([DONE, *NINTH])))
    as_json = read_dump(tmp_path / "trace_0.json")
    assert as_json.calls == dumped(tmp_path, NINTH)[0].calls


def test_a_pickle_runs_nothing(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UnreadableLog, match="names a class"):
        dumped(tmp_path, content([Payload()]))
    assert not (tmp_path / "ran").exists()


def test_a_dump_cut_anywhere_gets_a_message(tmp_path):
    whole = pickle.dumps(content([DONE, *NINTH]), protocol=2)
    for length in random.Random(0).sample(range(2, len(whole)), 40):
        (tmp_path / "trace_0").write_bytes(whole[:length])
        with pytest.raises(UnreadableLog, match="trace_0 is no"):
            read_dump(tmp_path / "trace_0")
