"""Small helpers that the parts of the rig share."""

import os
import re
import subprocess
import tempfile
from hashlib import sha256
from pathlib import Path

ROOT = Path("/run/rig")


def size(text: str) -> int:
    number, unit = re.fullmatch(r"([\d.]+) ?([KMGT])iB", text).groups()
    return int(float(number) * 1024 ** ("KMGT".index(unit) + 1))


def sh(*words: object) -> None:
    subprocess.run([str(word) for word in words], check=True)


def write(path: Path, text: object, mode: int = 0o644) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(str(text))
    path.chmod(mode)
    return path


def compile_library(source: str, target: Path, *flags: str) -> None:
    built = Path(tempfile.gettempdir()) / f"rig-{sha256(repr((source, flags)).encode()).hexdigest()[:16]}.so"
    if not built.exists():
        handle, partial = tempfile.mkstemp()
        os.close(handle)
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", partial, *flags], input=source, text=True, check=True
        )
        os.replace(partial, built)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(built.read_bytes())
