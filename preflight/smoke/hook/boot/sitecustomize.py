"""Loads the hook as each Python of a smoke run starts, then runs the sitecustomize that this one hides."""

import importlib.util
import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
PACKAGE = "_preflight_smoke"


def load_hook() -> None:
    """Import the folder above as a package of its own."""
    spec = importlib.util.spec_from_file_location(PACKAGE, os.path.join(os.path.dirname(HERE), "__init__.py"))
    assert spec and spec.loader
    hook = importlib.util.module_from_spec(spec)
    sys.modules[PACKAGE] = hook
    spec.loader.exec_module(hook)
    hook.install()


def step_aside() -> None:
    """Leave sys.path as it would have been, and import the job's own sitecustomize, if it has one."""
    sys.path[:] = [entry for entry in sys.path if entry != HERE]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if "_PREFLIGHT_SMOKE" in os.environ and sys.version_info[:2] > (3, 7):
        load_hook()
    step_aside()
