"""The interpreter runs nothing, always ends, and agrees with Python where it is certain."""

import ast
import os
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripts import TRAINER, Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_nothing_is_run(project):
    project.read("open('ran', 'w')\nimport os\nos.mkdir('made')")
    assert not {"ran", "made"} & {*os.listdir(project.folder), *os.listdir()}


@pytest.mark.parametrize(
    "bomb",
    [
        "a = 'x' * 10 ** 12\nb = 9 ** 9 ** 9 ** 9\nc = f'{1:{10 ** 12}}'\nd = '%999999999999d' % 1",
        "a = 'xx'\n" + "a = a + a\n" * 99,
        "a = 99\n" + "a = a * a\n" * 99,
        "a = [1]\n" + "a = [a, a]\n" * 99 + "a == a\nstr(a)\nimport torch\ntorch.f(a)",
        "a = [1]\n" + "a = [*a, *a]\n" * 99,
        "a = [1]\na.append(a)\nb = {}\nb[1] = b\na == b",
        "def f0(): pass\n" + "".join(f"def f{n + 1}(): f{n}(); f{n}(); f{n}()\n" for n in range(20)) + "f20()",
        "x = " + "1 + " * 900 + "1",
    ],
    ids=range(8),
)
def test_bombs_end(project, bomb):
    project.read(TRAINER, bomb)
    assert project.script is None or project.script.trainer


NAMES = st.sampled_from("abc")
ATOMS = NAMES | st.sampled_from(["0", "1", "2", "None", "True", "''", "'s'", "HIDDEN", "d.get('k')", "o.x"])
EXPRESSIONS = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["and", "or", "==", "!="]), inner)
        | st.builds("({} if {} else {})".format, inner, inner, inner)
        | st.builds(str.format, st.sampled_from(["(not {})", "(f({}) is None)", "({} in (1, None))", "f({})"]), inner)
    ),
    max_leaves=4,
)
TARGETS = NAMES | st.sampled_from(["d['k']", "o.x"])


def nested(head, *bodies):
    return head.format(*(textwrap.indent("\n".join(body), " ") for body in bodies))


STATEMENTS = st.recursive(
    st.builds("{} = {}".format, TARGETS, EXPRESSIONS),
    lambda inner: st.builds(
        nested,
        st.builds(lambda test: f"if {test}:\n{{}}\nelse:\n{{}}", EXPRESSIONS)
        | st.builds(lambda test: f"if {test}:\n{{}}", EXPRESSIONS)
        | st.just("for _ in range(HIDDEN * 3):\n{}")
        | st.just("try:\n{}\n 1 / HIDDEN\nexcept Exception:\n{}"),
        st.lists(inner, min_size=1, max_size=3),
        st.lists(inner, min_size=1, max_size=2),
    ),
    max_leaves=6,
)


@settings(max_examples=int(os.environ.get("PREFLIGHT_TEST_EXAMPLES", 80)))
@given(st.lists(STATEMENTS, min_size=1, max_size=4))
def test_a_value_that_is_called_certain_is_what_python_computes(tmp_path_factory, statements):
    """HIDDEN is known only to the run, so the reader's answer must hold for each of its values."""
    start = "class O: x = 0\ndef f(v):\n if v: return 1\n return v\na, b, c, d, o = 0, 1, None, {}, O()\n"
    shown = ["a", "b", "c", "d.get('k')", "o.x"]
    body = start + "\n".join(statements) + "\n" + "".join(f'seen["{name}"] = str({name})\n' for name in shown)
    project = Project(tmp_path_factory.getbasetemp() / "sound")
    claimed = project.read("from os import environ as seen\n", body).script.environment
    for hidden in (0, 1):
        seen = {}
        exec(compile(ast.parse(body), "generated", "exec"), {"HIDDEN": hidden, "seen": seen})
        assert all(claimed[name] in (None, seen[name]) for name in shown), body
