"""`explain` on written logs. tests/system/explain/test_crashes.py has the real ones."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.explain import Log, explain, explain_text, scan
from preflight.explain.catalog import advice_for, causes, signatures, tomllib
from preflight.explain.weigh import weigh
from preflight.report.explanation import PHASES, render
from tests.support.logs import FINISHED, OOM, RESET, STEPS, TIMEOUT, died
from tests.support.running import ROOT

DATA = ROOT / "tests/data/crashes"
REPORTS = [
    json.loads(line)
    for name in ("logs.jsonl", "reports.jsonl")
    for line in (DATA / name).read_text(encoding="utf-8").splitlines()
]
EXAMPLES = tomllib.loads((DATA / "examples.toml").read_text(encoding="utf-8"))


def read(text, name="-"):
    log = Log(name)
    data = text if isinstance(text, bytes) else text.encode()
    for start in range(0, len(data), 4096):
        log.feed(data[start : start + 4096])
    return log.close()


def explained(*texts):
    return explain([read(text, f"node{number}") for number, text in enumerate(texts)])


def with_traceback(example):
    """Write out "FILE, in NAME -> LINE". A FILE that is indented stands for a line of code in a library."""
    *frames, error = example.split(" -> ")
    if not frames or ", in " not in frames[0]:
        return example
    text = "Traceback (most recent call last):\n"
    for frame in frames:
        file, name = frame.split(", in ")
        code = "    f()"
        if file.startswith(" "):
            file, code = "library/module.py", file
        text += f'  File "{Path("/v/site-packages", file)}", line 1, in {name}\n{code}\n'
    return text + error


@pytest.mark.parametrize("id", [signature.id for signature in signatures() if signature.cause])
def test_each_signature_is_the_best_clue_in_its_examples(id):
    for example in EXAMPLES[id]:
        assert [clue.sighting.signature.id for clue in weigh([read(with_traceback(example))])][:1] == [id], example


def test_the_catalog_names_only_what_exists():
    assert {signature.cause for signature in signatures()} - {""} == set(causes())
    names = {*causes(), *(signature.id for signature in signatures())}
    for signature in signatures():
        assert {*signature.yields} <= names and {*signature.others} <= {*causes()} and signature.phase in ("", *PHASES)
    assert all(advice_for(cause, phase).fix for cause in causes() for phase in PHASES)


def test_only_real_checks_are_named():
    named = {signature.check for signature in signatures()}
    named |= {advice_for(cause, phase).check for cause in causes() for phase in PHASES}
    existing = {path.stem.replace("_", "-") for path in (ROOT / "checks").iterdir()}
    assert named - {None, ""} <= existing


def each_line(change):
    return lambda log: "".join(change(line) + "\n" for line in log.splitlines())


FORMS = {
    "plain": str,
    "windows": lambda log: "\ufeff" + log.replace("\n", "\r\n"),
    "rank": each_line("[rank3]: {}".format),
    "pdsh": each_line("gpu-07: {}".format),
    "srun": each_line(" 3: {}".format),
    "tee": each_line("[default0]:{}".format),
    "kubernetes": each_line("2024-01-01T10:00:00.123Z {}".format),
    "colour": each_line(
        lambda line: "\x1b[31m" + line.replace("Error:", "Error\x1b[0m:").replace("-9", "\x1b[1;36m-9\x1b[0m")
    ),
    "markdown": lambda log: "### Bug\n\nIt fails:\n\n```console\n" + log + "\n```\nAny idea?\n",
    "quoted": each_line("> {}".format),
    "after a bar": each_line("\r  0%|    | 0/9 [00:00<?, ?it/s]\r{}".format),
    "stray bytes": lambda log: b"\xff\x00\xc3\n" + log.encode() + b"\n\x80\x00",
}


@pytest.mark.parametrize("form", FORMS)
def test_public_reports_in_each_form(form):
    answers = [(report["source"], explained(FORMS[form](report["log"])).cause, report["causes"]) for report in REPORTS]
    assert [answer for answer in answers if answer[1] not in answer[2]] == []


def short_logs(name):
    for part in ("\n" + (DATA / name).read_text(encoding="utf-8")).split("\n=== ")[1:]:
        heading, _, logs = part.partition("\n")
        yield from ((heading.split()[0].split(","), log + "\n") for log in logs.split("\n--\n"))


HARMLESS = """\
df: /root/.triton/autotune: No such file or directory
 [WARNING]  async_io requires the dev libaio .so object and headers but these were not found.
/usr/bin/ld: cannot find -lcufile: No such file or directory
[W socket.cpp:697] [c10d] The client socket has failed to connect to [localhost]:29500 (errno: 99 - Cannot assign).
n1:7:7 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file: No such file or directory
"""
SETTINGS = {
    "alone": str,
    "after harmless lines": HARMLESS.__add__,
    "before the cleanup": lambda log: log + RESET + died(1) + "ChildFailedError:\n",
    "with a rank's prefix": FORMS["rank"],
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", ["excerpts.txt", "written.txt"])
def test_short_logs_in_each_setting(name, setting):
    answers = [(explained(SETTINGS[setting](log)).cause, causes, log) for causes, log in short_logs(name)]
    assert [answer for answer in answers if answer[0] not in answer[1]] == []


def test_a_log_that_ends_with_its_own_explanation_keeps_its_cause():
    for report in REPORTS:
        first = explained(report["log"])
        assert explained(report["log"] + "\n" + render(first, places=False)).cause == first.cause, report["source"]


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (STEPS, None),
        (STEPS + FINISHED, None),
        (OOM + STEPS + FINISHED, None),
        (OOM + STEPS + died(1), "unknown"),
        (OOM + STEPS + died(-9), "host-oom"),
        (OOM + "{'loss': 1.0}\n" + died(1), "gpu-oom"),
        (OOM + "".join(f"[rank{rank}]:  3%|#  | 3/99 [00:01]\n" for rank in range(8)) + died(1), "gpu-oom"),
        (OOM + died(1) + STEPS + FINISHED, None),
        (OOM + died(1) + "Setting OMP_NUM_THREADS environment variable\nKeyError: 'x'\n" + died(1), "script-error"),
        (OOM + died(1) + STEPS + RESET + died(1), "gpu-oom"),
        (OOM + died(1) + "ChildFailedError:\n" + STEPS, "gpu-oom"),
        (" 3%|#  | 3/99 [00:01<00:09]KeyError: 'x'\n" + died(1), "script-error"),
        (RESET + died(-9), "host-oom"),
        (RESET + died(-7), "shm"),
        (RESET + "[rank1]: KeyError: 'x'\n" + died(1), "script-error"),
        (RESET + died(1), "unknown"),
        (TIMEOUT + "ValueError: garbage\n" + died(-6), "collective-timeout"),
        ("ValueError: first\n" + TIMEOUT + died(-6), "script-error"),
        (RESET + "forcefully exiting via 9\n" + died(1) + "  exitcode  : -9 (pid: 7)\n", "unknown"),
        ("UserWarning: CUDA out of memory\n" + STEPS + died(1), "unknown"),
        ("UserWarning: Failed to load image extension: undefined symbol: f, ImportError\n" + died(1), "unknown"),
        ("[W socket.cpp:436] failed to bind (errno: 98 - Address already in use).\nKeyError: 1\n", "script-error"),
        (STEPS + FINISHED + "Exception ignored in: <f>\nTraceback (most recent call last):\nTypeError: x\n", None),
        ("ModuleNotFoundError: No module named 'apex'\nLoading checkpoint shards:  0%\nKeyError: 1\n", "script-error"),
        ("Installed CUDA version 11.8 does not match the version torch was compiled with 11.7 but since the APIs are "
         "compatible, accepting this combination\n" + died(-9), "host-oom"),
        ("n1:7:7 [0] NCCL INFO Channel 00 : 0[0] -> 1[1] via P2P/IPC\n" + STEPS, None),
        ("warn  shm  may die with Bus error\n\nNo blockers: 1 warning, 9 passed (0.2 s)\n" + died(1), "unknown"),
        ("NVRM: Xid (PCI:0000:3b:00): 31, pid=7, MMU Fault\n" + died(1), "unknown"),
        (" 61%|###   | 610/1000 [2:02:00<1:18:00]\n", "unknown"),
        ("100%|######| 1000/1000 [3:20:00<00:00]\n", None),
        (FINISHED + "UserWarning: Failed to clone() tensor. Error: CUDA out of memory.\n" + TIMEOUT, "gpu-oom"),
        ("n1:7:7 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM\nNCCL INFO Connected all rings\n", "p2p"),
        ("", "unknown"),
    ],
)  # fmt: skip
def test_weighing(log, cause):
    assert explained(log).cause == cause


def test_the_node_that_died_explains_its_peers():
    found = explained(STEPS + RESET + died(1), "node2: " + died(-9))
    assert (found.cause, found.rank, found.host, found.phase) == ("host-oom", 2, "node2", "training")
    assert found.evidence[0].file == "node1"


def test_the_phase_decides_the_fix():
    before = {
        "loading": "Loading checkpoint shards:  50%|##  | 1/2 [00:09<00:09]",
        "tokenising": "Map: 9%|#  | 9/100 [00:01<00:09, 9 examples/s]",
        "training": " 60%|######   | 600/1000 [2:00:00<1:20:00]",
        "saving": "100%|######| 1000/1000 [3:20:00<00:00]",
    }
    for ending in (died(-9), TIMEOUT):
        found = [explained(f"\r{line}{ending}") for line in before.values()]
        assert [each.phase for each in found] == list(before)
        assert len({each.fix for each in found}) == len(before)
    assert "gpu-oom" in found[-1].others and "rank 0 entered the save alone" in found[-1].fix


def test_the_first_traceback_is_shown_once():
    lines = [
        "Traceback (most recent call last):", '  File "train.py", line 9, in <module>', "    main()",
        '  File "/v/site-packages/a.py", line 1, in f', "    g()",
        '  File "/v/site-packages/b.py", line 2, in g', "    1 / 0", "ZeroDivisionError: division by zero",
    ]  # fmt: skip
    found = explained("".join(f"[rank{rank}]: {line}\n" for line in lines for rank in (5, 1)) + died(1))
    assert [each.text for each in found.evidence] == lines[:3] + lines[5:]
    assert (found.rank, found.evidence[-1].line) == (5, 15)


def test_evidence_holds_no_secret_and_no_control_character():
    found = explained("ValueError: \x1b]0;title\x07 bad token hf_" + "a" * 30 + " at https://me:hunter22@hub.example\n")
    assert "bad token" in render(found)
    assert not any(word in render(found) for word in ("\x1b", "hunter22", "hf_aaa"))


@pytest.mark.parametrize("filler", [b"x", b"a line that says nothing\n", b"Error" + b" " * 50, b"\r 0%|"])
def test_an_error_is_found_across_any_boundary(monkeypatch, filler):
    monkeypatch.setattr(scan, "BLOCK", 8192)
    monkeypatch.setattr(scan, "TAIL", 4096)
    for length in range(8192 - 45, 8192 + 10, 12):
        before = (filler * length)[:length] + b" "
        found = explained(before + OOM.encode() + (filler * 20_000)[:20_000])
        assert (found.cause, found.evidence[0].line) == ("gpu-oom", before.count(b"\n") + 1)


def test_memory_does_not_grow_with_the_log():
    log = Log("-")
    for number in range(12):
        log.feed("".join(f"ValueError: {chr(97 + number)}{each:x}\n" for each in range(60_000)).encode())
        assert len(log._buffer) < scan.BLOCK + scan.TAIL
    assert len(log.close().sightings) <= scan.WORDINGS * scan.REPEATS


PIECES = st.sampled_from([phrase.encode() for signature in signatures() for phrase in signature.says])
GLUE = st.sampled_from(
    [b"\n", b"\r", b"[rank1]: ", b": ", b"\x1b[0m", b'  File "a", line 1, in f\n', b"9" * 5000, b" GiB "]
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(PIECES | GLUE | st.binary(max_size=8), max_size=30))
def test_any_bytes_get_an_answer(pieces):
    found = explained(b"".join(pieces))
    assert found.cause in (None, *causes())
    assert render(found).replace("\n", "").isprintable()


IN_A_WORKER = """\
Traceback (most recent call last):
  File "/home/me/train.py", line 30, in <module>
    for batch in loader:
  File "/v/site-packages/torch/_utils.py", line 7, in reraise
    raise exception
ValueError: Caught ValueError in DataLoader worker process 0.
Original Traceback (most recent call last):
  File "/v/site-packages/torch/utils/data/_utils/worker.py", line 3, in _worker_loop
    data = fetcher.fetch(index)  # may raise StopIteration
  File "/home/me/rows.py", line 12, in __getitem__
    raise ValueError(message)
ValueError: row 7 has no answer, but found
  - a question
"""


@pytest.mark.parametrize("form", FORMS)
def test_a_workers_error_is_shown_whole_with_the_users_frame(form):
    found = explained(FORMS[form](IN_A_WORKER + died(1)))
    assert (found.cause, found.confidence, found.place) == ("script-error", "high", "/home/me/rows.py:12")
    assert found.error == "ValueError: row 7 has no answer, but found\n  - a question"
    assert "StopIteration" not in render(found)


@pytest.mark.parametrize(("wrapper", "shown"), [("RuntimeError: no such metric", True), ("RuntimeError: 'f1'", False)])
def test_a_wrapper_is_shown_where_it_says_more(wrapper, shown):
    root = with_traceback("lib/a.py, in read -> KeyError: 'f1'")
    outer = with_traceback(f"/home/me/train.py, in main -> lib/a.py, in read -> {wrapper}")
    found = explained(f"{root}\n\nThe above exception was the direct cause of the following exception:\n\n{outer}\n")
    assert found.error.startswith("KeyError: 'f1'") and (wrapper in found.error) == shown
    assert (found.place, found.package) == ("/home/me/train.py:1", "lib")


@pytest.mark.parametrize(
    ("file", "cause", "package", "confidence"),
    [
        ("/home/verl/train.py", "script-error", None, "high"),
        ("/home/me/src/datasets/rows.py", "script-error", None, "high"),
        ("torch/nn/modules/linear.py", "script-error", "torch", "medium"),
        ("/usr/lib/python3.11/random.py", "script-error", "Python", "medium"),
        ("peft/peft_model.py", "packages", "peft", "low"),
        ("/work/LLaMA-Factory/src/llamafactory/train/tuner.py", "packages", "llamafactory", "low"),
        ("/work/ms-swift/swift/llm/base.py", "packages", "swift", "low"),
    ],
)
def test_the_innermost_frame_decides_the_blame(file, cause, package, confidence):
    found = explained(with_traceback(f"/home/me/train.py, in main -> {file}, in f -> IndexError: out of range"))
    assert (found.cause, found.package, found.confidence) == (cause, package, confidence)


def test_an_evaluations_bar_is_not_the_step():
    training = " 61%|###  | 610/1000 [2:02:00<1:18:00]\n{'loss': 1.0}\n"
    for bar in (" 15%|#  | 3/20", "100%|###| 20/20", "  1%|  | 30/3000"):
        found = explained(f"{training}{bar} [00:01<00:09]\x1b[A\n{OOM}")
        assert (found.phase, found.step) == ("evaluating", "610/1000")
        assert "per_device_eval_batch_size" in found.fix
    found = explained(f"{training}100%|###| 20/20\n 61%|###  | 611/1000\n{OOM}")
    assert (found.phase, found.step) == ("training", "611/1000")


def test_a_known_issue_gives_the_advice_unless_the_versions_rule_it_out():
    error = "ImportError: cannot import name 'log' from 'torch.distributed.elastic.agent.server.api'"
    found = explain_text(error)
    assert found.check == "packages" and "pip install 'deepspeed>=0.14.4'" in found.fix
    assert explain_text(error, versions={"deepspeed": "0.16.0"}).issue is None


def test_auto_is_not_advised_where_it_is_the_cause():
    found = explain_text(
        "ValidationError: 1 validation error for DeepSpeedZeroConfig\nstage3_prefetch_bucket_size\n"
        "  Input should be a valid integer, got a number with a fractional part\n"
    )
    assert '"stage3_prefetch_bucket_size": 50000000' in found.fix and "auto" not in found.fix


def test_a_last_fatal_line_is_quoted():
    found = explained(STEPS + "2025-01-01 CRITICAL the licence server said no\n" + died(1))
    assert found.cause == "unknown" and "licence server" in found.evidence[0].text
    assert explained("ERROR could not reach the dashboard\n" + STEPS + FINISHED).cause is None


def test_the_message_of_a_plain_exit_is_quoted_and_a_step_is_not():
    assert explained(STEPS + "no tokenizer folder, giving up\n" + died(1)).evidence[0].text.startswith("no tokenizer")
    assert len(explained(STEPS + died(1)).evidence) == 1


def test_a_bug_in_a_mapped_function_is_the_scripts():
    root = with_traceback("datasets/arrow_dataset.py, in map -> /home/me/train.py, in fmt -> NameError: x")
    outer = with_traceback("/home/me/train.py, in main -> multiprocess/pool.py, in get -> NameError: x")
    found = explained(f"{root}\n\nThe above exception was the direct cause of the following exception:\n\n{outer}\n")
    assert found.cause == "script-error"
