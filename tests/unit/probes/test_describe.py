import pytest

from preflight.probes._describe import is_launcher
from preflight.system import proc


@pytest.mark.parametrize(
    ("name", "command", "expected"),
    [
        ("torchrun", "/env/bin/python /env/bin/torchrun train.py", True),
        ("pt_elastic", "python launch.py", True),
        ("python", "python /env/torch/distributed/run.py train.py", True),
        ("python", "python -m torch.distributed.launch train.py", True),
        ("python", "python -u -m deepspeed.launcher.launch --world_info=e30=", True),
        ("ds", "python /env/bin/ds train.py", True),
        ("accelerate", "python /env/bin/accelerate launch train.py", True),
        ("accelerate", "python /env/bin/accelerate config", False),
        ("tune", "python /env/bin/tune run lora", True),
        ("python", "python -u train.py --deepspeed ds.json", False),
        ("bash", "bash -c torchrun train.py", False),
    ],
)
def test_which_processes_are_launchers(monkeypatch, name, command, expected):
    monkeypatch.setattr(proc, "command", lambda _: command.split())
    status = proc.Stat(pid=7, name=name, state="S", parent=1, session=1, started=0, resident=0, has_terminal=False)
    assert is_launcher(status) is expected
