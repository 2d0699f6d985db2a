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
# unless srun takes the job's counts and bindings from its environment.
SRUN = (
    "exec env -u SLURM_GPUS -u SLURM_GPUS_PER_TASK -u SLURM_GPU_BIND -u SLURM_TRES_PER_TASK -u SLURM_TRES_BIND "
    "srun --overlap --nodes=1 --ntasks=1 --ntasks-per-node=1 --cpu-bind=none --mpi=none --job-name=preflight "
    "--export=ALL --quiet --nodelist=%host /bin/sh -c "
)


@dataclass
class Reply:
    """The last lines that a node wrote."""

    output: deque[str] = field(default_factory=lambda: deque(maxlen=KEPT))
    errors: deque[str] = field(default_factory=lambda: deque(maxlen=KEPT))
    code: int | None = None  # None where it didn't end in time


def fan_out(
    command: str,
    inputs: Mapping[str, bytes],
    *,
    slurm: bool,
    width: int,
    connect: float,
    timeout: float,
    on_done: Callable[[], None],
) -> dict[str, Reply]:
    """Run a shell command on each node of `inputs`, which holds its standard input. The times are for each node."""
    replies = {node: Reply() for node in inputs}

    class Listener(EventHandler):  # type: ignore[misc]
        def ev_read(self, worker: Any, node: Any, sname: str, msg: bytes) -> None:
            reply = replies[str(node)]
            (reply.errors if sname == worker.SNAME_STDERR else reply.output).append(msg.decode(errors="replace"))

        def ev_hup(self, worker: Any, node: Any, rc: int) -> None:
            replies[str(node)].code = rc

        def ev_close(self, worker: Any, timedout: bool) -> None:
            on_done()

    task = task_self()
    task.set_info("fanout", width)
    task.set_info("connect_timeout", max(connect, 1))
    for kept_by_task in ("stdout_msgtree", "stderr_msgtree"):
        task.set_default(kept_by_task, False)
    line = SRUN + quote(command).replace("%", "%%") if slurm else command
    try:
        for node, data in inputs.items():
            worker = task.shell(
                line, nodes=node, remote=not slurm, tree=False, stderr=True, timeout=timeout, handler=Listener()
            )
            worker.write(data)
            worker.set_write_eof()
        task.run()
    finally:
        task.abort(kill=True)
    return replies
