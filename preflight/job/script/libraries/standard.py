"""The standard library's paths, variables and search path, and the loaders of config files."""

import copy
import os
from pathlib import Path
from typing import Any

from preflight.job.script.flow import LibraryCall
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.libraries.builtin import call_method
from preflight.job.script.modules import MODELLED
from preflight.job.script.values import (
    ABSENT,
    ATTRIBUTES,
    MORE,
    UNKNOWN,
    LibraryObject,
    options,
)

# These give back their one argument, or something that stands for it.
PASS_THROUGH = ("pathlib.Path", "os.path.abspath", "os.path.realpath", "os.fspath", "torch.compile")
CONFIG_LOADERS = ("yaml.safe_load", "yaml.load", "json.load")
MAY_EXTEND_PATH = ("sys.path.", "site.", "os.system", "subprocess.", "pip.", "runpy.", "builtins.exec")
PATH_LIBRARIES = ("rootutils", "pyrootutils")


def handle_call(reader: Interpreter, call: LibraryCall) -> Any:
    name = call.target.name
    if name == "typing.cast" and call.args:
        return call.args[-1]
    if name in PASS_THROUGH and call.args:
        return call.args[0] if len(call.args) == 1 else UNKNOWN
    if name == "os.getenv":
        return call_method(reader, reader.environ, "get", [*call.args, *call.keywords.values()], {})
    if name == "importlib.import_module" and call.args and isinstance(call.args[0], str):
        return _installed_module(reader, call.args[0])
    if name == "dataclasses.field":
        return _field_default(reader, call)
    if name in CONFIG_LOADERS and call.args and isinstance(call.args[0], LibraryObject):
        return _load_config(reader, call, call.args[0].attrs.get("file"))

    if name == "builtins.open":
        call.result.attrs["file"] = call.get("file", 0)
    elif name == "datasets.load_dataset" and isinstance(call.keywords.get("data_files"), list | dict):
        call.keywords["data_files"] = call.keywords["data_files"].copy()  # what is added later is not loaded
    elif name in ("os.putenv", "os.unsetenv") and call.args:
        reader.store(reader.environ, call.args[0], UNKNOWN)
    elif name.removeprefix("unittest.").startswith("mock.patch") and call.args:
        _patch(reader, call)
    elif name.startswith("dotenv."):
        reader.environ[MORE] = UNKNOWN
    elif name.startswith(MAY_EXTEND_PATH) or call.library in PATH_LIBRARIES:
        _extend_path(reader, call)
    return ABSENT


def handle_attribute(reader: Interpreter, owner: LibraryObject, name: str) -> Any:
    if name == "__dict__":
        if owner.name in ("object()", "argparse.Namespace()"):
            return owner.attrs
        return LibraryObject(ATTRIBUTES, owner=owner)
    if owner.name == "sys" and name in ("path", "meta_path", "modules"):
        reader.path_extended = True
    return ABSENT


def _installed_module(reader: Interpreter, dotted: str) -> Any:
    """The object for a module or a class of one of the libraries that we know; ABSENT for any other."""
    top, *rest = dotted.split(".")
    return reader.import_dotted(top, rest) if top in MODELLED else ABSENT


def _patch(reader: Interpreter, call: LibraryCall) -> None:
    """Note what unittest.mock replaces."""
    owner = call.args[0]
    if isinstance(owner, str):
        owner = _installed_module(reader, owner.rpartition(".")[0])
    if isinstance(owner, LibraryObject):
        reader.assigned.add(owner.name)


def _field_default(reader: Interpreter, call: LibraryCall) -> Any:
    if factory := call.keywords.get("default_factory"):
        with reader.within(certain=False):  # it runs only where the field is not given
            return reader.call(factory, [], {}, call.where)
    return call.get("default", default=UNKNOWN)


def _load_config(reader: Interpreter, call: LibraryCall, path: Any) -> Any:
    """The content of a file, if it is the one that the command line names."""
    arguments = reader.arguments
    if not arguments.file or arguments.file not in options(path):
        return UNKNOWN
    if call.reach.certain and isinstance(path, str) and call.name != "load":
        reader.opens_config = True
    if not arguments.document:
        return UNKNOWN
    return copy.deepcopy(arguments.document)


def _extend_path(reader: Interpreter, call: LibraryCall) -> None:
    """Note that more modules may be importable from here on, and search the folder that is added."""
    reader.path_extended = True
    texts = [value for value in call.possible_arguments() if isinstance(value, str)]
    if call.library == "pip" or any("install" in text.split() for text in texts):
        reader.may_install = True
    if call.library in PATH_LIBRARIES:
        folder = UNKNOWN  # the project's root
    elif call.target.name.startswith("sys.path.") and call.args:
        folder = call.args[-1]
    else:
        return
    search = reader.modules.search
    if isinstance(folder, str):
        search.append(Path(os.path.normpath(reader.cwd / folder)))
    else:  # a folder that we can't compute is usually one above the script
        search += [reader.cwd, *list(search[0].parents)[:2]]
