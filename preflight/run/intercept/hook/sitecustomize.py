"""Runs as each Python under `preflight run --intercept` starts, and hands a launcher over to `preflight run`.

The interpreter is the job's: this file may use only the standard library, as Python 3.6 has it.
"""

import contextlib
import os
import sys

STATE = "_PREFLIGHT_HOOK"
HERE = os.path.dirname(os.path.abspath(__file__))
FOR_NOTHING = HERE + "/."  # stands in an empty PYTHONPATH, so that `$PYTHONPATH:lib` still means the current folder too
# Isolated, so that the script's PYTHONPATH and folder can't shadow preflight's own imports.
LOAD = "import sys; sys.path[:] = sys.argv.pop(1).split(':'); from preflight.cli import main"


def own_pythonpath() -> str:
    """PYTHONPATH as the script would have had it."""
    entries = os.environ.get("PYTHONPATH", "").split(":")
    return ":".join("" if entry == FOR_NOTHING else entry for entry in entries if entry != HERE)


def typed_command() -> "tuple[str, list[str], list[str]]":
    """The console script or module that this Python runs, its arguments, and a line that starts it again."""
    with open("/proc/self/cmdline", "rb") as file:
        python, *words = [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]
    at = 0
    while words[at].startswith("-") and not words[at].startswith(("-m", "-c")) and words[at][-1] != "m":
        at += 2 if words[at] in ("-W", "-X") else 1
    whole = [sys.executable, *words]
    if words[at].startswith("-") and words[at][-1] == "m" and words[at][1] != "c":
        return words[at + 1], words[at + 2 :], whole
    if words[at].startswith("-"):
        return words[at][2:] if words[at].startswith("-m") else "", words[at + 1 :], whole
    by_shebang = False
    if "/" in words[at] and os.path.isfile(words[at]) and os.access(words[at], os.X_OK):
        with open(words[at], "rb") as file:
            by_shebang = os.fsencode(python) in file.read(1024).replace(b"#!", b" ").replace(b'"', b" ").split()
    return os.path.basename(words[at]), words[at + 1 :], words[at:] if by_shebang else whole


def unhook() -> str:
    """Give the environment back as the script would have had it. Returns the folder of this run."""
    folder, bash_env = (os.environ.pop(name, "") for name in ("_PREFLIGHT_FOLDER", "_PREFLIGHT_BASH_ENV"))
    if os.environ.get("BASH_ENV") != os.path.join(os.path.dirname(HERE), "bash_env.sh"):
        bash_env = os.environ.get("BASH_ENV", "")
    put("PYTHONPATH", own_pythonpath())
    put("BASH_ENV", bash_env)
    for name in list(os.environ):
        if name.startswith(("_PREFLIGHT_", "__preflight_")):  # the second are exported under `set -a`
            del os.environ[name]
    return folder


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
    """Become `preflight run -- THIS COMMAND`, if it is a launcher's. What that starts no longer has the hook."""
    import json

    state = json.loads(os.environ[STATE])
    name, arguments, line = typed_command()
    verbs = state["commands"].get(name)
    if verbs is None or not arguments or (verbs and arguments[0] not in verbs) or {"-h", "--help"} & set(arguments):
        return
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
    empty_entry = pythonpath and "" in pythonpath.split(":")
    sys.path[here : here + 1] = [os.getcwd()] if empty_entry and os.getcwd() not in sys.path else []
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
    pythonpath = own_pythonpath()
    if not may_start_a_launcher():
        put("PYTHONPATH", pythonpath)
    step_aside(pythonpath)
