"""Runs one command on many nodes at once, through ClusterShell."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ClusterShell.Event import EventHandler
from ClusterShell.Task import task_self

from preflight.core.text import quote

KEPT = 20  # lines from each stream of each node

# A step for each node, so that a dead node can't abort the others. The step gets all the job's GPUs on that node,
# unless srun takes the job's counts and bindings from its environment. Tasks per GPU would even end it, as they
# conflict with --ntasks-per-node [slurm_opt.c].
NOT_INHERITED = (
    "SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK",
    "SLURM_TRES_BIND", "SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES",
)  # fmt: skip
SRUN = (
    f"exec env -u {' -u '.join(NOT_INHERITED)} "
    "srun --overlap --nodes=1 --ntasks=1 --ntasks-per-node=1 --cpu-bind=none --mpi=none --job-name=preflight "
    "--export=ALL --quiet --nodelist=%host /bin/sh -c "
)


@dataclass
class NodeOutput:
    """The last lines that a node wrote."""

    lines: deque[str] = field(default_factory=lambda: deque(maxlen=KEPT))
    errors: deque[str] = field(default_factory=lambda: deque(maxlen=KEPT))
    code: int | None = None  # None where it didn't end in time


class OutputCollector(EventHandler):  # type: ignore[misc]
    """Hears ClusterShell's events for one node."""

    def __init__(self, output: NodeOutput, on_done: Callable[[], None]) -> None:
        super().__init__()
        self._output = output
        self._on_done = on_done

    def ev_read(self, worker: Any, node: Any, sname: str, msg: bytes) -> None:
        line = msg.decode(errors="replace")
        if sname == worker.SNAME_STDERR:
            self._output.errors.append(line)
        else:
            self._output.lines.append(line)

    def ev_hup(self, worker: Any, node: Any, rc: int) -> None:
        self._output.code = rc

    def ev_close(self, worker: Any, timedout: bool) -> None:
        self._on_done()


def fan_out(
    command: str,
    inputs: Mapping[str, bytes],
    *,
    slurm: bool,
    width: int,
    connect: float,
    timeout: float,
    on_done: Callable[[], None],
) -> dict[str, NodeOutput]:
    """Run a shell command on each node of `inputs`, which holds its standard input. The times are for each node."""
    outputs = {node: NodeOutput() for node in inputs}
    task = task_self()
    task.set_info("fanout", width)
    task.set_info("connect_timeout", max(connect, 1))
    for kept_by_task in ("stdout_msgtree", "stderr_msgtree"):
        task.set_default(kept_by_task, False)
    if slurm:
        command = SRUN + quote(command).replace("%", "%%")
    try:
        for node, data in inputs.items():
            collector = OutputCollector(outputs[node], on_done)
            worker = task.shell(
                command, nodes=node, remote=not slurm, tree=False, stderr=True, timeout=timeout, handler=collector
            )
            worker.write(data)
            worker.set_write_eof()
        task.run()
    finally:
        task.abort(kill=True)
    return outputs
