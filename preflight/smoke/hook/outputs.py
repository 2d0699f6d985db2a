"""Sends the job's writes to the scratch folder, where the sandbox would refuse them, and lets it read them back.

Each such path has a shadow in the scratch folder. This is a convenience, not a protection: what it misses, such as a
shell command's write, the kernel refuses.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import itertools
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from os import access, listdir, lstat, mkdir  # as they are before we wrap them
from typing import Any

from .patching import after_import, wrap
from .plan import PLAN

# Caches that are written, or imported from, without Python's functions for files.
CACHES = ("HF_MODULES_CACHE", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
LEFT_ALONE = ("/dev/", "/proc/", "/sys/")
SHADOWS = "written"  # their folder, in the scratch folder
LARGEST_COPY = 2**26  # bytes, of a file that is opened to add to it
TAKING_A_PATH = ("stat", "lstat", "statvfs", "access", "readlink", "listxattr", "getxattr", "chdir")
TAKING_A_PATH_TO_CHANGE = ("chmod", "chown", "utime", "setxattr", "truncate", "remove", "unlink", "rmdir")
Redirect = Callable[[Any], Any]


def install() -> None:
    if not PLAN.read_only:
        return
    for name in CACHES:
        if _shadow(os.environ.get(name) or os.path.expanduser("~")):
            os.environ[name] = os.path.join(PLAN.scratch, "caches", name.lower())
    for name in TAKING_A_PATH + TAKING_A_PATH_TO_CHANGE:
        _replace(os, name, _redirecting(to_read, 0, "path"))
    for name in ("rename", "replace", "link"):
        _replace(os, name, _rename)
    _replace(os, "mkdir", _redirecting(_to_make, 0, "path"))
    _replace(os, "symlink", _redirecting(_to_make, 1, "dst"))
    _replace(os, "open", _open_descriptor)
    _replace(os, "listdir", _list)
    _replace(os, "scandir", _scan)
    _replace(io, "open", _open_file)
    builtins.open = io.open

    _in_library("torch.serialization", "_open_zipfile_writer", to_write, 0, "name_or_buffer")
    _in_library("safetensors.torch", "save_file", to_write, 1, "filename")
    _in_library("safetensors.torch", "load_file", to_read, 0, "filename")
    _in_library("pyarrow", "memory_map", to_read, 0, "path")
    for module, owner in (
        ("tokenization_utils_base", "PreTrainedTokenizerBase"),
        ("modeling_utils", "PreTrainedModel"),
    ):
        _in_library(f"transformers.{module}", f"{owner}.from_pretrained", _to_load, 1, "pretrained_model_name_or_path")
    _in_library(
        "transformers.tokenization_utils_base", "PreTrainedTokenizerBase.save_pretrained", _to_fill, 1, "save_directory"
    )


def to_read(path: Any) -> Any:
    """Return the shadow if the job has made it, and otherwise the path. A folder that is in both is read from both."""
    shadow = _shadow(path)
    if shadow is None:
        return _behind(path)
    if not _exists(shadow) or (_is_folder(shadow) and _exists(path)):
        return path
    return shadow


def _behind(path: Any) -> Any:
    """Return the real file for a path among the shadows that the job has not written, as after a change of folder."""
    root = f"{PLAN.scratch}/{SHADOWS}"
    if _is_named(path) and os.path.abspath(path).startswith(f"{root}/") and not _exists(path):
        return os.path.abspath(path)[len(root) :]
    return path


def _is_named(path: Any) -> bool:
    """Whether an argument is a path in text, and not a descriptor or a file object."""
    return isinstance(path, (str, os.PathLike)) and isinstance(os.fspath(path), str) and bool(os.fspath(path))


def to_write(path: Any) -> Any:
    """Return the shadow, ready to be written, unless the write would fail without us too."""
    shadow = _shadow(path)
    if shadow is None:
        return path
    parent = os.path.dirname(os.path.abspath(path))
    if _exists(parent):
        if not access(path if _exists(path) else parent, os.W_OK) and not _is_mounted_read_only(parent):
            return path
        _make_folders(os.path.dirname(shadow))
    return shadow


def _to_make(path: Any) -> Any:
    return path if _exists(path) else to_write(path)


def _to_fill(folder: Any) -> Any:
    """Return a folder's shadow, which then exists."""
    shadow = to_write(folder)
    if shadow is not folder:
        _make_folders(shadow)
    return shadow


def _to_load(folder: Any) -> Any:
    """Return the shadow of a folder in which the job has saved a model or a tokenizer."""
    shadow = _shadow(folder)
    if shadow and _is_folder(shadow) and any(name.endswith("config.json") for name in listdir(shadow)):
        return shadow
    return folder


def _to_change(path: Any) -> Any:
    """Return the shadow, with what the file holds so far."""
    shadow = to_write(path)
    if shadow is not path and _exists(path) and not _exists(shadow):
        if os.path.getsize(path) > LARGEST_COPY:
            return path
        shutil.copyfile(path, f"{shadow}.{os.getpid()}")
        os.replace(f"{shadow}.{os.getpid()}", shadow)
    return shadow


def _shadow(path: Any) -> str | None:
    """Where a path's shadow lies, if writes to that path are refused."""
    if not _is_named(path):
        return None
    whole = os.path.abspath(path)
    if f"{whole}/".startswith((f"{PLAN.scratch}/", *LEFT_ALONE)):
        return None
    if not any(f"{whole}/".startswith(folder.rstrip("/") + "/") for folder in PLAN.read_only):
        return None
    return f"{PLAN.scratch}/{SHADOWS}{whole}"


def _exists(path: Any) -> bool:
    try:
        lstat(path)
    except (OSError, ValueError, TypeError):
        return False
    return True


def _is_folder(shadow: str) -> bool:
    return _exists(shadow) and stat.S_ISDIR(lstat(shadow).st_mode)


def _is_mounted_read_only(folder: str) -> bool:
    return "/" not in PLAN.read_only and bool(os.statvfs(folder).f_flag & os.ST_RDONLY)


def _make_folders(folder: str) -> None:
    if not _exists(folder):
        _make_folders(os.path.dirname(folder))
        with contextlib.suppress(FileExistsError):
            mkdir(folder)


class _Replacement:
    """A function in the place of a built-in one. Like that, it doesn't become a method when a class holds it."""

    def __init__(self, original: Any, wrapper: Callable[..., Any]) -> None:
        self.original = self.__wrapped__ = original
        self.__name__ = self.__qualname__ = original.__name__
        self.wrapper = wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_relative_to_a_descriptor = any(name.endswith("dir_fd") and kwargs[name] is not None for name in kwargs)
        if is_relative_to_a_descriptor:
            return self.original(*args, **kwargs)
        return self.wrapper(self.original, *args, **kwargs)

    def __reduce__(self) -> str:
        return str(self.__name__)  # datasets pickles the functions that it maps, with what they use


def _replace(module: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(module, name)
    replacement = _Replacement(original, wrapper)
    replacement.__module__ = module.__name__
    setattr(module, name, replacement)
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if original in able:
            able.add(replacement)


def _redirecting(redirect: Redirect, position: int, keyword: str) -> Callable[..., Any]:
    """Make a wrapper that redirects one argument."""

    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if keyword in kwargs:
            kwargs[keyword] = redirect(kwargs[keyword])
        elif position < len(args):
            args = (*args[:position], redirect(args[position]), *args[position + 1 :])
        return original(*args, **kwargs)

    return wrapper


def _in_library(module: str, function: str, redirect: Redirect, position: int, keyword: str) -> None:
    """Redirect a path that a library hands to compiled code."""
    owner, _, name = function.rpartition(".")
    wrapper = _redirecting(redirect, position, keyword)
    after_import(module, lambda loaded: wrap(getattr(loaded, owner) if owner else loaded, name, wrapper))


def _open_file(original: Callable[..., Any], /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    redirect = to_read
    if "x" in mode:
        redirect = _to_make
    elif "w" in mode:
        redirect = to_write
    elif "a" in mode or "+" in mode:
        redirect = _to_change
    return original(redirect(file), mode, *args, **kwargs)


def _open_descriptor(original: Callable[..., int], /, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
    redirect: Redirect = to_read
    if flags & os.O_TMPFILE == os.O_TMPFILE:
        redirect = _to_fill
    elif flags & os.O_EXCL:
        redirect = _to_make
    elif flags & os.O_TRUNC:
        redirect = to_write
    elif flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        redirect = _to_change
    return original(redirect(path), flags, *args, **kwargs)


def _rename(original: Callable[..., None], /, src: Any, dst: Any, **kwargs: Any) -> None:
    original(to_read(src), to_write(dst), **kwargs)


def _is_in_both(path: Any) -> bool:
    shadow = _shadow(path)
    return shadow is not None and _is_folder(shadow) and _exists(path)


def _list(original: Callable[..., list[Any]], /, path: Any = ".") -> list[Any]:
    names = original(to_read(path))
    if _is_in_both(path):
        names = list(dict.fromkeys(names + original(_shadow(path))))
    return names


def _scan(original: Callable[..., Any], /, path: Any = ".") -> Any:
    if not _is_in_both(path):
        return original(to_read(path))
    with original(_shadow(path)) as made, original(path) as real:
        return _Entries({entry.name: entry for entry in itertools.chain(made, real)}.values())


class _Entries:
    """What `os.scandir` returns, for entries that have been read."""

    def __init__(self, entries: Any) -> None:
        self.entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self.entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass
