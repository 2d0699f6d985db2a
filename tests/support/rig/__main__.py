"""The rig's command line: `python -m tests.support.rig`."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.rig import PROGRAM, cases_of, enter, judge, line_of, load


def score(files: list[Path], program: str) -> int:
    cases = list(cases_of(files).items())
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda case: judge(case[1], program), cases))
    for (name, _), faults in zip(cases, results, strict=True):
        if faults:
            print(f"{name}: {'; '.join(faults)}")
    held = sum(not faults for faults in results)
    print(f"{held} of {len(cases)} scenarios hold")
    return int(held < len(cases))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default=PROGRAM)
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("score", help="judge every scenario of these files").add_argument("files", type=Path, nargs="+")
    one = verbs.add_parser("enter", help="run a shell line on one scenario's machine")
    one.add_argument("file", type=Path)
    one.add_argument("name")
    one.add_argument("line", nargs="?", help="default: the scenario's own, as a table")
    arguments = parser.parse_args()
    program = os.path.abspath(arguments.program)
    if arguments.verb == "score":
        return score(arguments.files, program)
    scenario = load(arguments.file)[arguments.name]
    return enter(scenario, arguments.line or line_of(scenario, ""), program).returncode


if __name__ == "__main__":
    sys.exit(main())
