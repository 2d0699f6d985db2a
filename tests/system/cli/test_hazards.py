"""Hangs, missing permissions, signals and crowds: preflight ends, launches the job, and leaves nothing behind."""

import json
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import rig
from tests.support.hazards import sandbox
from tests.support.running import PREFLIGHT

pytestmark = pytest.mark.skipif(bool(rig.obstacle()), reason=str(rig.obstacle()))
needs_fuse = pytest.mark.skipif(not os.path.exists("/dev/fuse"), reason="needs /dev/fuse")
JOB = "./torchrun --nproc_per_node=2 --master_port=29500 train.py"
BUSY = f"""{sys.executable} -c 'import os, signal, socket
s = socket.create_server(("", 29500)); os.fork() or signal.pause()' hazards.py >&- 2>&-"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "train.py").write_text("import helper\n")
    (tmp_path / "helper.py").touch()
    (tmp_path / "torchrun").write_text("#!/bin/sh\necho LAUNCHED\n")
    (tmp_path / "torchrun").chmod(0o755)
    yield tmp_path
    assert not [path for path in tmp_path.rglob("*") if path.name == "__pycache__" or path.suffix == ".tmp"]


def side_by_side(lines, project):
    with ThreadPoolExecutor(len(lines)) as pool:
        return dict(zip(lines, pool.map(lambda line: sandbox(line, project), lines.values()), strict=True))


@needs_fuse
@pytest.mark.parametrize("mount", ["deaf", "mute"])
def test_a_hung_file_system_does_not_hold_the_job(project, mount):
    """`cat` ends only when no process of ours holds the pipe, and `flock -n` passes only when none holds the lock."""
    run = "preflight run --timeout 3"
    lines = {
        "model": f"{run} -- {JOB} --model_name_or_path hung/m",
        "output": f"{run} -- {JOB} --output_dir hung/out",
        "config": f"{run} -- {JOB} --deepspeed hung/ds.json",
        "path": f"{run} -- PATH=$PWD/hung:$PATH {JOB}",
        "report": f"{run} --only port --output hung/report -- {JOB}",
        "watch": f"{run} --watch -- {JOB} --model_name_or_path hung/m",
        "live": f"{run} --live --only model-files -- {JOB} --model_name_or_path hung/m",
    }
    lines = {
        name: f"hazard {mount} hung; (flock 7; {line} 2>&1 | cat) 7>{name}.lock; flock -n {name}.lock echo FREE"
        for name, line in lines.items()
    }
    for name, output in side_by_side(lines, project).items():
        assert "LAUNCHED" in output and "FREE" in output, name


@needs_fuse
def test_a_hung_file_system_loses_no_stop_and_no_setting(project):
    (project / "strict").mkdir()
    (project / "strict/preflight.toml").write_text('format = "json"\nfail-on = "unknown"\n')
    check, covered = "preflight check --timeout 2", "mkdir -p $RANDOM/a; cd $_; hazard mute ."
    lines = {
        "stop": f"{BUSY}; preflight run --timeout 8 --only port --output hung/report -- {JOB}",
        "check": f"{BUSY}; preflight check --timeout 8 --only port --output hung/report -- {JOB}",
        "settings": f"cd strict; {check} --machine ../hung/node.json",
        "strict": f"{covered}; preflight run --timeout 2 --fail-on unknown -- echo LAUNCHED",
        "folder": f"{covered}; preflight run --timeout 2 -- echo LAUNCHED",
        "ended": f"timeout 3 preflight check --timeout 1h -- {JOB} --model_name_or_path hung/m",
    }
    lines = {name: f"hazard mute hung; ({line}; echo exit $?) | cat" for name, line in lines.items()}
    outputs = side_by_side(lines, project)
    codes = {name: int(output.split()[-1]) for name, output in outputs.items()}
    assert codes == {"stop": 125, "check": 1, "settings": 1, "strict": 125, "folder": 0, "ended": 124}
    assert [name for name, output in outputs.items() if "LAUNCHED" in output] == ["folder"]
    assert json.loads(outputs["settings"].rpartition("exit")[0])["verdict"] == "unknown"


def test_a_silent_name_server_and_a_silent_hub(project):
    (project / "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:30 attempts:5\n")
    job = "./torchrun --nnodes 2 --node_rank 1 --master_addr head.test train.py --model_name_or_path org/model"
    start = "hazard silent; mount --bind resolv.conf /etc/resolv.conf; env -i PATH=$PATH HOME=$PWD"
    run = f"timeout 100 preflight run --verbose --only network,hub -- {job}"
    lines = {hub: f"{start} HF_ENDPOINT=http://{hub}:8080 {run}" for hub in ("hub.test", "127.0.0.1")}
    for output in side_by_side(lines, project).values():
        assert "LAUNCHED" in output and not re.search(r"(?m)^pass +(hub|network)", output)


NOBODY = "setpriv --reuid 54321 --regid 54321 --clear-groups"  # who has no entry in /etc/passwd
# Such a user may not be able to reach the tests' own folders.
REACH = "--inh-caps +dac_read_search --ambient-caps +dac_read_search"


def test_few_rights_and_odd_surroundings(project):
    run = f"{PREFLIGHT} run --timeout 60 --skip launch,disk,model-files -- $PWD/torchrun $PWD/train.py"
    rank = "LOCAL_RANK=0 CROSS_RANK=0 CROSS_SIZE=1 LOCAL_SIZE=1"
    lines = {
        "stranger": f"{NOBODY} {REACH} env -i {run}",
        "hidepid": f"mount -o remount,hidepid=2 /proc; {NOBODY} {REACH} {run}",
        "no /proc": f"mount -t tmpfs none /proc; {run}; umount /proc",
        "no /sys": f"mount -t tmpfs none /sys; {run}",
        "read-only": f"mount -o remount,bind,ro /; {run}",
        "bare": f"env -i HOME=/no/such PATH= {run}",
        "deleted": f"set -- {run}; cd $(mktemp -d -p .); rmdir $PWD; $@",
        "C locale": f"LC_ALL=C PYTHONUTF8=0 PYTHONCOERCECLOCALE=0 {run} --model_name_or_path $'\\xff\\xc3\\xa9'",
        "not UTF-8": f"LC_ALL=C.UTF-8 X=$'\\xff' {run} --output_dir $'\\xff' --model_name_or_path $'a/\\xfe'",
        "few files": f"(ulimit -n 11; {run} 2>&1 | tail -1)",
        "one process": f"{NOBODY} {REACH} prlimit --nproc=1 {run}",
        "small files": f"(ulimit -f 0; {run} 2>&1) | cat",
        "churn": f"(while :; do {rank} setsid -f true; done) & {run}; kill $!",
    }
    for name, output in side_by_side(lines, project).items():
        assert "LAUNCHED" in output, name
        assert ("other users' are hidden" in output) == (name == "hidepid"), name


def test_closed_and_broken_descriptors(project):
    check = f"preflight check --timeout 60 --only port --format json -- {JOB}"
    run = "preflight run --timeout 60 --only port -- sh -c 'ls /proc/$$/fd >fds'"
    output = sandbox(
        f"""
        {check} <&- >&- 2>&-; echo closed $?
        {check} >/dev/full; echo full $?
        exec 5> >(:); wait $!; {check} >&5; echo broken $?; exec 5>&-
        {BUSY}; {check} <&- >&- 2>&-; echo stopped $?
        {run} <&- 2>&-; mv fds ours; {run.partition("-- ")[2]} <&- 2>&-; cmp fds ours
        """,
        project,
    )
    assert output.split("\n") == ["closed 0", "full 0", "broken 0", "stopped 1", ""]


def test_sixty_four_copies_see_a_free_port(project):
    check = f"preflight check --timeout 200 --only port,stale-processes --format nagios -- {JOB}"
    assert sandbox(f"for _ in $(seq 64); do {check} & done; wait", project).count("PREFLIGHT OK") == 64


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "KILL"])
def test_a_signal_while_a_child_hangs_ends_all(project, name):
    """The job's Python is a shim that never answers."""
    (project / "python").write_text("#!/bin/sh\n: >started\nsleep 1000\n")
    (project / "python").chmod(0o755)
    run = "env --default-signal preflight run --timeout 1h --python ./python -- echo LAUNCHED"
    line = f"{run} & until [ -e started ]; do sleep 0.1; done; sleep 0.5; kill -{name} $!; wait $! 2>&-; echo $?"
    assert int(sandbox(line, project)) - 128 == {"HUP": 1, "INT": 2, "KILL": 9, "TERM": 15}[name]


def test_ctrl_c_at_any_moment(project):
    """Each run is interrupted a little later, from the first moment at which our own code runs."""
    start = "import preflight.cli as c, os; os.write(3, b'\\n'); c.main()"
    run = f'env --default-signal setsid {sys.executable} -c "{start}" run --skip launch -- sleep 1000'
    pauses = " ".join(f"{0.005 * 1.5**step:.3f}" for step in range(12))
    loop = f"{run} 3>go 2>>log & read <go; sleep $pause; kill -INT -$!; wait $!; echo $?"
    output = sandbox(f"mkfifo go; for pause in {pauses}; do {loop}; done; grep Traceback log", project)
    assert output.split() == ["130"] * 12


def test_the_first_process_of_a_container_can_be_stopped(project):
    wait = f"preflight run --wait 1h --timeout 60 --only port -- {JOB}"
    first = "$(</proc/$!/task/$!/children)"
    stop = f"until grep -qs waiting log; do sleep 0.1; done; kill -$name {first}; wait $!; echo $?; rm log"
    line = f"env --default-signal unshare --pid --fork --mount-proc {wait} 2>log & {stop}"
    assert sandbox(f"{BUSY}; for name in TERM INT; do {line}; done", project).split() == ["143", "130"]


@pytest.mark.skipif(not shutil.which("pgrep"), reason="needs pgrep")
def test_a_hung_driver_goes_when_we_are_killed():
    find = "pgrep -f '_nvml[.]py'"
    wait = f"for _ in $(seq 300); do {{}} {find} >/dev/null && break; sleep 0.1; done"
    line = f"preflight check --timeout 1h & {wait.format('')}; sleep 1; kill -9 $!; {wait.format('!')}; {find}"
    done = rig.enter(rig.resolve({"like": "a100-node", "nvml_hangs": True}), line, capture_output=True, timeout=300)
    assert (done.returncode, done.stdout) == (1, "")
