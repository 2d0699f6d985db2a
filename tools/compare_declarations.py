"""Compares what preflight reads from installed source with what the real classes declare.

    python tools/compare_declarations.py real.json SITE_PACKAGES

real.json is from tools/real_declarations.py. Anything real that we would refuse is printed, and makes the exit code 1.
"""

import json
import math
import sys
from collections import Counter
from pathlib import Path

from preflight.job.declarations.choices import choices_of, registered
from preflight.job.declarations.classes import declared_by
from preflight.job.declarations.exports import lacks
from preflight.job.declarations.source import Installed
from preflight.job.frameworks.llamafactory import TEMPLATES

EXPORTS_TRIED = 200  # of each library, evenly spread: a model's name may need a search of many files


def compare(real, installed):
    """Yield each thing that was compared, and how it came out."""
    for dotted, constructor in real["classes"].items():
        declared = declared_by(installed, [dotted])
        if declared is None:
            yield "class", dotted, "not judged"
        elif constructor["open"]:
            yield "class", dotted, "followed to its parent"
        else:
            yield "class", dotted, outcome(constructor["names"], declared.names)
    for dotted, flags in real["parsers"].items():
        declared = declared_by(installed, [dotted])
        if declared is None:
            yield "parser", dotted, "not judged"
            continue
        yield "parser", dotted, outcome(flags, declared.names)
        for name, values in flags.items():
            choices = choices_of(installed, declared, name, by_parser=True)
            if values and choices:
                yield "choices", f"{dotted} {name}", outcome(values, choices.values)
            elif values:
                yield "choices", f"{dotted} {name}", "not judged"
            elif choices:
                yield "choices", f"{dotted} {name}", "tested after parsing"
    for library, names in real["exports"].items():
        for name in [name for name in names if name.isidentifier()][:: len(names) // EXPORTS_TRIED + 1]:
            is_missed = lacks(installed, installed.module(library), name, math.inf)
            yield "export", f"{library}.{name}", "WRONG" if is_missed else "same"
    if "templates" in real:
        yield "registry", "templates", outcome(real["templates"], registered(installed, TEMPLATES[1]).values)


def outcome(real, read):
    if set(real) - set(read):
        return "WRONG"
    return "same" if set(real) == set(read) else "more lenient"


def main():
    real = json.loads(Path(sys.argv[1]).read_text())
    totals = Counter()
    for kind, name, result in compare(real, Installed([Path(sys.argv[2])])):
        totals[kind, result] += 1
        if result != "same":
            print(f"  {name}: {result}")
    for (kind, result), number in sorted(totals.items()):
        print(f"{kind}, {result}: {number}")
    return any(result == "WRONG" for _, result in totals)


if __name__ == "__main__":
    sys.exit(main())
