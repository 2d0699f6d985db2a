import pytest

from tools.compare_deepspeed import compare


def test_it_agrees_with_the_real_libraries(tmp_path):
    pytest.importorskip("deepspeed")
    started, wrong = compare(150, tmp_path)
    assert 20 < started < 130
    assert wrong == []
