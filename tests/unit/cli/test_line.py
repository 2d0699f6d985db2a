"""The one reader of our command line."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.cli import check, parser
from preflight.cli.line import read_line
from preflight.cli.options import Subcommand

FLAGS = ["--skip", "--skip=a", "--verbose", "--verbose=1", "--timeout", "--model=", "b", "--", "-x", "--offline"]


@given(st.lists(st.sampled_from(FLAGS), max_size=6))
def test_a_plain_line_is_read_as_typer_would(words):
    line = read_line("check", words)
    if check.app.needs_no_typer(line):
        with mock.patch.object(Subcommand, "call", return_value=0) as call:
            parser.run(parser.build(check.app), words, "check")
        flags, command = call.call_args.args
        assert ({name: list(v) if name == "skip" else v for name, v in flags.items()}, list(command)) == (
            line.flags,
            list(line.argv),
        )


@pytest.mark.parametrize(
    ("text", "flags", "argv"),
    [
        ("--fault node python a.py --format json", {"fault": "node"}, "python a.py --format json"),
        ("--verbose python a.py -- b", {"verbose": True}, "python a.py -- b"),
        ("--formt json --fault=node -- python a.py", {"fault": "node"}, "python a.py"),
        ("--expect-gpus --fault node -- true", {"fault": "node"}, "true"),
        ("--fault node --typo python a.py -- b", {"fault": "node"}, ""),
    ],
)
def test_a_mistake_hides_no_flag_and_launches_no_part_of_a_command(text, flags, argv):
    line = read_line("run", text.split())
    assert (line.flags, list(line.argv)) == (flags, argv.split())
