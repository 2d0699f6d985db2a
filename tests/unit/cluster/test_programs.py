import ast
import sys
from pathlib import Path


def test_the_rank_program_runs_under_python_3_8():
    for program in Path(sys.modules["preflight"].__file__).parent.glob("cluster/programs/*.py"):
        tree = ast.parse(program.read_text(), feature_version=(3, 8))
        assert not any(isinstance(node, ast.ImportFrom) and "preflight" in node.module for node in ast.walk(tree))
