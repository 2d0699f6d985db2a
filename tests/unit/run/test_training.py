"""Which plain Python calls count as training."""

import pytest

from preflight.run.intercept.training import runs_training

LOOP = "def main():\n    run()\ndef run():\n    loss.backward()\n    optimizer.step()\ndef load(): pass\n"


@pytest.mark.parametrize(
    ("source", "trains"),
    [
        ("SFTTrainer(model).train()", True),
        ("L.Trainer().fit(model)", True),
        ("from loop import main\nmain()", True),
        ("from loop import load\nload()", False),
        ("Trainer(model).evaluate()", False),
        ("tokenizer.train(files)", False),
        ("def broken(", False),
    ],
)
def test_by_its_source(tmp_path, monkeypatch, source, trains):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop.py").write_text(LOOP)
    (tmp_path / "script.py").write_text(source)
    assert runs_training(["-W", "ignore", "script.py", "--lr", "1"]) is trains
    assert runs_training(["-um", "script"]) is trains
    assert not runs_training(["script.py", "--help"]) and not runs_training(["-c", "script.py"])
