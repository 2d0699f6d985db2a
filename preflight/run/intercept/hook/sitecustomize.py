"""Runs as each Python under `preflight run --intercept` starts, and hands a launcher over to `preflight run`.

The interpreter is the job's: this file may use only the standard library, as Python 3.6 has it.
"""

import contextlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

STATE = "_PREFLIGHT_HOOK"
HERE = os.path.dirname(os.path.abspath(__file__))
FOR_NOTHING = HERE + "/."  # stands in an empty PYTHONPATH, so that `$PYTHONPATH:lib` still means the current folder too
# Isolated, so that the script's PYTHONPATH and folder can't shadow preflight's own imports.
LOAD = "import sys; sys.path[:] = sys.argv.pop(1).split(':'); from preflight.cli import main"
COUNTS_GPUS = r"\s*import torch\s*[;\n]\s*print\(torch\.cuda\.device_count\(\)\)[;\s]*"


def own_pythonpath(env: "Mapping[str, str]") -> str:
    """Give PYTHONPATH as the script would have had it."""
    entries = env.get("PYTHONPATH", "").split(":")
    return ":".join("" if entry == FOR_NOTHING else entry for entry in entries if entry != HERE)


def typed_command() -> "tuple[str, list[str], list[str]]":
    """Give the console script or module that this Python runs, its arguments, and a line that starts it again."""
    with open("/proc/self/cmdline", "rb") as file:
        python, *argv = [os.fsdecode(argument) for argument in file.read().split(b"\0")[:-1]]
    again = [sys.executable, *argv]
    target, *arguments = without_options(argv)
    if target.startswith("-c"):
        return "", arguments, again
    if target.startswith("-") and target.endswith("m"):  # -m NAME, or -um NAME
        return arguments[0], arguments[1:], again
    if target.startswith("-m"):
        return target[2:], arguments, again
    if started_by_shebang(target, python):
        again = [target, *arguments]
    return os.path.basename(target), arguments, again


def without_options(argv: "list[str]") -> "list[str]":
    """Drop Python's own options, up to the script, -m or -c."""
    at = 0
    while argv[at].startswith("-"):
        option = argv[at]
        if option.startswith(("-m", "-c")) or option.endswith("m"):
            break
        at += 2 if option in ("-W", "-X") else 1
    return argv[at:]


def started_by_shebang(script: str, python: str) -> bool:
    """Whether the script can be run by itself, and then names this Python."""
    if "/" not in script or not os.path.isfile(script) or not os.access(script, os.X_OK):
        return False
    with open(script, "rb") as file:
        head = file.read(1024)
    return os.fsencode(python) in head.replace(b"#!", b" ").replace(b'"', b" ").split()


def starts_a_job(commands: "dict[str, list[str]]", name: str, arguments: "list[str]") -> bool:
    if name not in commands or not arguments:
        return False
    if "-h" in arguments or "--help" in arguments:
        return False
    subcommands = commands[name]
    return not subcommands or arguments[0] in subcommands


def unhooked(env: "Mapping[str, str]") -> "dict[str, str]":
    """Give these variables as the script would have had them."""
    bash_env = env.get("BASH_ENV", "")
    if bash_env == os.path.join(os.path.dirname(HERE), "bash_env.sh"):
        bash_env = env.get("_PREFLIGHT_BASH_ENV", "")
    ours = ("_PREFLIGHT_", "__preflight_")  # the second are exported under `set -a`
    own = {name: value for name, value in env.items() if not name.startswith(ours)}
    for name, value in (("PYTHONPATH", own_pythonpath(env)), ("BASH_ENV", bash_env)):
        if value:
            own[name] = value
        else:
            own.pop(name, None)
    return own


def unhook() -> str:
    """Give the environment back as the script would have had it. Returns the folder of this run."""
    folder = os.environ.get("_PREFLIGHT_FOLDER", "")
    own = unhooked(os.environ)
    for name in set(os.environ) - set(own):
        del os.environ[name]
    os.environ.update(own)
    return folder


def trains(arguments: "list[str]", if_missing: bool) -> bool:
    """Whether Python's arguments name a plain script that trains."""
    path = os.path.join(os.path.dirname(HERE), "training.py")
    names: "dict[str, Any]" = {}  # noqa: UP037
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), names)  # the job's Python can't import our package
    return bool(names["runs_training"](arguments, if_missing))


def only_counts_gpus(arguments: "list[str]") -> bool:
    import re

    return arguments[:1] == ["-c"] and bool(re.fullmatch(COUNTS_GPUS, arguments[1]))


def put(name: str, value: str) -> None:
    """Set a variable, or remove it if the value is empty."""
    if value:
        os.environ[name] = value
    else:
        os.environ.pop(name, None)


def may_start_a_launcher() -> bool:
    """Whether this Python's arguments name one, as those of `poetry run torchrun` do."""
    names = os.environ.get("_PREFLIGHT_NAMES", "").split()
    return any(os.path.basename(word) in names for word in getattr(sys, "argv", [])[1:])


def hand_over() -> None:
    """Become `preflight run -- THIS COMMAND`, if it launches or trains. What that starts no longer has the hook."""
    import json

    state = json.loads(os.environ[STATE])
    name, arguments, line = typed_command()
    python_arguments = line[1:] if line[0] == sys.executable else line
    stand_ins = state["stand_ins"]
    if stand_ins and only_counts_gpus(python_arguments):  # the sandbox shows none
        os.execv(stand_ins + "/preflight-gpu-count", ["preflight-gpu-count"])
    is_a_running_rank = "LOCAL_RANK" in os.environ and not stand_ins  # of a launcher that we don't know
    launches = starts_a_job(state["commands"], name, arguments)
    if not launches and (is_a_running_rank or not trains(python_arguments, if_missing=bool(stand_ins))):
        return
    if stand_ins:
        os.execv(stand_ins + "/preflight-record", ["preflight-record", *line])
    folder = unhook()
    if name != "preflight" or arguments[0] == "run":
        with contextlib.suppress(OSError):  # the script may have ended, or this may be another node
            open(os.path.join(folder, "seen"), "w").close()
    if name == "preflight":  # the script does its own checking; preflight hands on the environment that it began with
        os.execv(line[0], line)
    import subprocess

    python = [state["python"], "-I", "-c"]
    quiet = subprocess.DEVNULL
    subprocess.run([*python, LOAD, state["path"]], stdin=quiet, stdout=quiet, stderr=quiet, timeout=30, check=True)
    os.execv(python[0], [*python, LOAD + "; sys.exit(main())", state["path"], "run", *state["options"], "--", *line])


def step_aside(pythonpath: str) -> None:
    """Leave sys.path as it would have been, and run the sitecustomize that this one hides."""
    here = sys.path.index(HERE)
    has_empty_entry = pythonpath and "" in pythonpath.split(":")
    if has_empty_entry and os.getcwd() not in sys.path:
        sys.path[here] = os.getcwd()
    else:
        del sys.path[here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    try:
        hand_over()
    except (IndexError, KeyError):  # an interactive Python, or one that the script gave a new environment
        pass
    except Exception as error:
        sys.stderr.write(
            f"preflight: this call goes unchecked, as preflight could not start ({type(error).__name__})\n"
        )
    pythonpath = own_pythonpath(os.environ)
    if not may_start_a_launcher():
        put("PYTHONPATH", pythonpath)
    step_aside(pythonpath)
