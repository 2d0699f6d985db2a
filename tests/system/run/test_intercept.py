"""`run --intercept` under real shells. The launchers are Python scripts that say how they were started."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

LAUNCHER = f"""#!{sys.executable}
import json, os, subprocess, sys
print("LAUNCHED", json.dumps([sys.argv[1:], dict(os.environ), os.getpid()]), flush=True)
if os.environ.pop("AGAIN", None):
    subprocess.run([sys.argv[0], "--nnodes=none", "train.py"])
sys.exit(int(os.environ.get("JOB_EXIT", 0)))
"""
BAD = "--nnodes=$((1 - 1)) train.py"  # torchrun refuses it
NONE_SEEN = "no launcher call was seen"


@pytest.fixture
def work(tmp_path):
    for name in ("bin/torchrun", "bin/accelerate", "bin/tune", "other/torchrun"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(LAUNCHER)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "bin/python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (tmp_path / "bin/python").chmod(0o755)
    (tmp_path / "train.py").touch()
    (tmp_path / "tmp").mkdir()
    return tmp_path


def start(work, script, *, shell="bash", options=(), wrapped=True, **env):
    (work / "go.sh").write_text(script + "\n")
    ours = [sys.executable, "-m", "preflight", "run", "--intercept", "--only=launch", "--timeout=120", *options, "--"]
    env = {
        "PATH": f"{work}/bin:/usr/bin:/bin",
        "HOME": str(work),
        "TMPDIR": str(work / "tmp"),
        "LANG": "C.UTF-8",
        **env,
    }
    words = [*ours * wrapped, *filter(None, [shell]), "./go.sh"]
    pipe = subprocess.PIPE
    return subprocess.Popen(words, cwd=work, env=env, stdout=pipe, stderr=pipe, text=True, start_new_session=True)


def run(work, script, **details):
    with start(work, script, **details) as process:
        output, errors = process.communicate(timeout=300)
    assert not list((work / "tmp").iterdir())
    return subprocess.CompletedProcess(script, process.returncode, output, errors)


def launches(result):
    return [json.loads(line[9:]) for line in result.stdout.splitlines() if line.startswith("LAUNCHED")]


@pytest.mark.parametrize(
    "script",
    [
        f"set -euo pipefail; torchrun {BAD} | tee log",
        f"export PATH=$PWD/other:/usr/bin; exec torchrun {BAD}",
        f"A=1 env B=2 nohup timeout 200 $PWD/other/torchrun {BAD}",
        f"L='python -u -m torch.distributed.run'; $L {BAD}",
        f"go() {{ export PYTHONPATH=.; (other/torchrun {BAD}); }}; go",
        f"unset PYTHONPATH; bash -euc 'PYTHONPATH=. nohup torchrun {BAD}'",
        f"env PYTHONPATH=. python -m torch.distributed.run {BAD}",
        f"sh -c 'torchrun {BAD}'",
        f"export PYTHONPATH=$PWD; torchrun {BAD} $PYTHONPATH",
        f'export PYTHONPATH=$PWD; line=(other/torchrun {BAD}); "${{line[@]}}"',
        f'export PYTHONPATH=$PWD; go() {{ "$@"; }}; go other/torchrun {BAD}',
        f"export PYTHONPATH=$PWD BASH_ENV=/dev/null; echo 'torchrun {BAD}' >inner; bash inner",
        "accelerate launch --num_processes=many train.py",
        "tune run --nproc_per_node 2 lora_finetune_single_device --config x.yaml",
    ],
)
def test_a_bad_call_is_stopped_however_it_is_made(work, script):
    result = run(work, script)
    assert (result.returncode, launches(result)) == (125, []), result.stderr
    assert "Not ready" in result.stderr
    assert NONE_SEEN not in result.stderr


@pytest.mark.parametrize(
    ("script", "env"),
    [
        ("torchrun train.py 'two words' '' $'a\\nb' $'\\xff'", {}),
        ("export PYTHONPATH=$PYTHONPATH:lib; torchrun train.py", {}),
        ("export PYTHONPATH=lib:$PYTHONPATH; torchrun train.py", {"PYTHONPATH": "/a:/b", "BASH_ENV": "$HOME/own.sh"}),
        ("PYTHONPATH=lib torchrun train.py", {}),
        ("export PYTHONPATH=$PWD; torchrun $PYTHONPATH/train.py", {}),
        ("PYTHONPATH=never-exported; torchrun train.py", {}),
        ("set -u; export PYTHONPATH; true; PYTHONPATH=lib; torchrun train.py", {}),
        ("true; PYTHONPATH=lib; torchrun train.py", {"PYTHONPATH": ""}),
        ("set -a; A=1; torchrun train.py", {}),
    ],
)
def test_the_launcher_gets_what_it_would_have_got(work, script, env):
    (work / "own.sh").write_text("export FROM_BASH_ENV=1\n")
    results = [run(work, script, wrapped=wrapped, **env) for wrapped in (True, False)]
    ((arguments, variables, _),), ((plain_arguments, plain_variables, _),) = map(launches, results)
    assert " passed" in results[0].stderr
    assert arguments == plain_arguments
    assert variables | {"_": ""} == plain_variables | {"_": ""}


def test_the_script_goes_on_and_its_exit_code_is_kept(work):
    result = run(work, f"torchrun {BAD}; echo first=$?; JOB_EXIT=7 torchrun train.py; echo second=$?; exit 3")
    assert (result.returncode, len(launches(result))) == (3, 1)
    assert "first=125" in result.stdout
    assert "second=7" in result.stdout


def test_what_the_launcher_starts_is_not_checked_again(work):
    result = run(work, "AGAIN=1 torchrun train.py", PREFLIGHT_INTERCEPT="1")
    assert (result.returncode, len(launches(result))) == (0, 2)
    assert "Not ready" not in result.stderr


def test_a_call_in_the_background_is_checked_and_keeps_its_pid(work):
    result = run(work, "PYTHONPATH=. nohup torchrun train.py & echo $!; wait")
    assert str(launches(result)[0][2]) in result.stdout.splitlines()
    assert "Not ready" in run(work, f"nohup torchrun {BAD} &").stderr


def test_a_call_that_the_script_checks_itself_is_checked_once(work):
    result = run(work, f"python -m preflight run --only=launch --warn-only=launch -- torchrun {BAD}")
    assert (len(launches(result)), result.stderr.count("can't be '0'")) == (1, 1)
    assert NONE_SEEN not in result.stderr


def test_options_reach_the_inner_check(work):
    assert launches(run(work, f"torchrun {BAD}", options=["--warn-only=launch"]))


def test_other_commands_are_left_alone(work):
    (work / "lib").mkdir()
    (work / "lib/sitecustomize.py").write_text("print('own hook')\n")
    (work / "lib/show.py").write_text("import sys; print(sys.path)\n")
    script = """
        set -eu
        inner() { :; }; outer() { trap 'echo returned' RETURN; inner; echo inside; }
        command -v torchrun python deepspeed || true
        mkdir -p made && echo $_
        export PYTHONPATH=${PYTHONPATH-}:lib WHERE=$(command -v python); echo $WHERE
        python lib/show.py
        accelerate env >/dev/null; tune download x >/dev/null; torchrun --help >/dev/null
        false | true; echo ${PIPESTATUS[*]}
        set -x; echo traced; set +x
        outer
    """
    ours, plain = (run(work, script, wrapped=wrapped) for wrapped in (True, False))
    assert "own hook" in plain.stdout
    assert (ours.returncode, ours.stdout) == (0, plain.stdout)
    assert ours.stderr.startswith(plain.stderr + "preflight: " + NONE_SEEN)


@pytest.mark.parametrize("env", [{}, {"PYTHONPATH": "/usr", "BASH_ENV": "/dev/null"}])
def test_the_script_sees_its_own_variables(work, env):
    (work / "inner.sh").write_text('cd "$PYTHONPATH" && pwd\n')
    (work / "show.py").write_text("import os; print(os.environ.get('PYTHONPATH'))\n")
    script = """
        set -eu
        echo "${PYTHONPATH-unset} ${BASH_ENV-unset} $PATH"
        env | grep -E '^(PYTHONPATH|BASH_ENV|PATH)=' | sort
        python show.py
        export PYTHONPATH=$PWD/bin
        python show.py; (cd $PYTHONPATH; pwd)
        name=PYTHONPATH; echo ${!name}; printenv $name
        for folder in $PYTHONPATH; do echo $folder; done
        mkdir -p $PYTHONPATH/made && echo $_
        { echo kept; } >$PYTHONPATH/log; cat bin/log
        sh inner.sh; bash inner.sh
        inner() { local PYTHONPATH=other; python -V; echo $PYTHONPATH; }; inner; echo $PYTHONPATH
        cat <<END
        $PYTHONPATH\nEND
        unset PYTHONPATH; PYTHONPATH=plain; python show.py; declare -p PYTHONPATH
        RANDOM=1; echo $RANDOM; [[ ab =~ a(.) ]]; echo ${BASH_REMATCH[1]}; false || echo $?
    """
    ours, plain = (run(work, script, wrapped=wrapped, **env) for wrapped in (True, False))
    assert plain.returncode == 0, plain.stderr
    assert (ours.returncode, ours.stdout) == (0, plain.stdout), ours.stderr


def test_another_shell_sees_its_own_pythonpath(work):
    assert run(work, "cd $PYTHONPATH; pwd", shell="sh", PYTHONPATH="/usr").stdout == "/usr\n"


def test_a_script_without_a_shebang_runs(work):
    (work / "go.sh").touch(0o755)
    assert run(work, f"torchrun {BAD}", shell=None).returncode == 125


def test_the_scripts_modules_do_not_shadow_ours(work):
    (work / "typer.py").write_text("raise SystemExit(9)\n")
    (work / "go.sh").write_text(f"export PYTHONPATH=$PWD; torchrun {BAD}\n")
    (work / "away").mkdir()
    (work / "away/tmp").symlink_to(work / "tmp")
    assert run(work / "away", "cd ..; bash go.sh", PATH=f"{work}/bin:/usr/bin:/bin").returncode == 125


def test_our_own_trouble_stops_nothing(work):
    result = run(work, f"_PREFLIGHT_HOOK=${{_PREFLIGHT_HOOK/bin\\/python/gone}} torchrun {BAD}")
    assert (result.returncode, len(launches(result))) == (0, 1)
    assert "unchecked" in result.stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_script_once(work, send):
    script = "trap 'echo got' TERM; echo ready; until [ -e done ]; do sleep 0.05; done; kill -USR1 $$"
    with start(work, script) as process:
        assert process.stdout.readline() == "ready\n"
        send(process.pid, signal.SIGTERM)
        assert process.stdout.readline() == "got\n"
        time.sleep(0.5)
        (work / "done").touch()
        output, _ = process.communicate(timeout=60)
    assert (process.returncode, output) == (-signal.SIGUSR1, "")
    assert not list((work / "tmp").iterdir())
