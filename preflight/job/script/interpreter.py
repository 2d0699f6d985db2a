"""The state of one reading of a script: the job's ranks, variables and arguments, and what was noticed on the way."""

from pathlib import Path
from typing import Any

from preflight.core.redaction import secrets_in
from preflight.facts.command import Problem
from preflight.facts.job import Job
from preflight.facts.script import Parser
from preflight.facts.training import Arguments, Setting
from preflight.job.script.flow import LibraryCall
from preflight.job.script.imports import Imports
from preflight.job.script.modules import Modules
from preflight.job.script.values import MORE, UNKNOWN, ConfigNode, LibraryObject, fold_constant, ranked, reachable

SET_BY_LAUNCHERS = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "OMP_NUM_THREADS")
DEVICES = "CUDA_VISIBLE_DEVICES"


class Interpreter(Imports):
    """Python's statements, run for one job. The handlers in `libraries` read and write this state."""

    def __init__(
        self, job: Job, arguments: Arguments, modules: Modules, cwd: Path, until: float, gpus: int | None
    ) -> None:
        super().__init__(modules, cwd, until)
        self.arguments = arguments
        self.gpus = gpus
        self.workers: dict[LibraryCall, list[LibraryCall]] = {}  # each call that starts processes, and their calls
        self.declared: set[str] = set()  # the script's own options, by name_like_this
        self.assigned: set[str] = set()  # the names of the libraries' objects in which it sets something
        self.may_install = False  # it runs pip
        self.opens_config = False  # it is seen to read the file of `arguments`
        self.parsed_settings: dict[str, Setting] = {}  # what Hydra and its like give it, by dotted key
        self.strict_parsers: list[Parser] = []  # those that exit on a flag which they lack
        self.problems: list[Problem] = []  # what such a library would refuse
        self.changes_folder = False  # a library does, as Hydra may
        self.calls_before_training: int | None = None  # None until a Trainer has surely started

        self.far_rank = _rank_on_second_node(job)
        self.rank: Any = UNKNOWN
        self.local_rank: Any = UNKNOWN
        if job.distributed:
            self.rank = ranked(0, self.far_rank or 1)
            if job.nproc_per_node != 1:
                self.local_rank = ranked(0, 1)

        self.environ = self._variables_of_ranks(job)
        self.inherited = dict(self.environ)

        self.argv: list[Any] = [job.program.script, *job.program.arguments]  # as launched
        self.local_rank_flag: Any = None  # the value of the flag that the launcher adds, if it adds one
        if job.program.injected:
            self.argv.insert(1, f"{job.program.injected}=0")
            self.local_rank_flag = self.local_rank

        self.library("os").attrs["environ"] = self.environ
        self.library("sys").attrs["argv"] = list(self.argv)
        self.library("typing").attrs["TYPE_CHECKING"] = False

    @property
    def current_argv(self) -> Any:
        """What sys.argv holds by now."""
        return self.library("sys").attrs["argv"]

    def device_count(self) -> Any:
        """What torch.cuda.device_count() gives."""
        same_devices = self.environ.get(DEVICES) is self.inherited.get(DEVICES)
        if self.gpus and same_devices:
            return self.gpus
        return UNKNOWN

    def note_problem(self, problem: Problem, call: LibraryCall) -> None:
        """Keep what a library would refuse. That is certain only on a line that is surely reached."""
        self.problems.append(problem._replace(certain=problem.certain and self.reach.certain and call.reach.certain))

    def doubt_config(self, node: ConfigNode) -> None:
        """Make every value under a node uncertain."""
        for item in reachable([node]):
            if isinstance(item, dict):
                self.mark_unknown(item)

    def _variables_of_ranks(self, job: Job) -> dict[Any, Any]:
        """What os.environ holds when the script starts."""
        variables: dict[Any, Any] = {**job.env, **dict.fromkeys(SET_BY_LAUNCHERS, UNKNOWN)}
        if job.spawned_at:  # no launcher sets these
            variables["RANK"] = UNKNOWN
            variables["LOCAL_RANK"] = UNKNOWN
        else:
            variables["RANK"] = fold_constant(str, self.rank)
            variables["LOCAL_RANK"] = fold_constant(str, self.local_rank)
            if job.distributed and job.world_size:
                variables["WORLD_SIZE"] = str(job.world_size)
        if not job.launcher.variables_are_known:
            variables[MORE] = None
        # The script must not get to build an address that we ask, or a name that we show, out of a secret.
        for name, value in job.env.items():
            if secrets_in({name: value}):
                variables[name] = LibraryObject("?")
        return variables


def _rank_on_second_node(job: Job) -> int | None:
    """The rank that stands for all but the first in a job of several nodes. It differs from its local rank."""
    if job.min_nodes <= 1 or not job.nproc_per_node:
        return None
    if job.nproc_per_node == 1:
        return 1
    return job.nproc_per_node + 1
