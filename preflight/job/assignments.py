"""The NAME=value words that may stand before a command."""

import re
from collections.abc import Sequence

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=", re.ASCII)


def split_assignments(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Split the leading NAME=value words from the rest."""
    variables = {}
    rest = list(argv)
    while rest and ASSIGNMENT.match(rest[0]):
        name, _, value = rest.pop(0).partition("=")
        variables[name] = value
    return variables, rest
