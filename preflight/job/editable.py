"""Packages that `pip install -e` has mapped to a folder with setuptools' import hook, and so are not on sys.path."""

import re
from collections.abc import Iterable
from pathlib import Path

from preflight.system.files import read_if_possible


def editable_packages(sites: Iterable[Path]) -> dict[str, Path]:
    """Return the folder of each, by the name that imports it."""
    packages: dict[str, Path] = {}
    for site in sites:
        for finder in sorted(site.glob("__editable___*.py")):
            if mapping := re.search(r"^MAPPING\b.*", read_if_possible(finder), re.MULTILINE):
                packages |= {name: Path(folder) for name, folder in re.findall(r"'([\w.]+)': '([^']+)'", mapping[0])}
    return packages
