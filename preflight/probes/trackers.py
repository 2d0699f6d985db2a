"""The experiment trackers that the job will start: whether each has a key, and whether its server answers."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from preflight.core.plugins import probe
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv
from preflight.facts.request import Deadline, Options
from preflight.facts.script import Script
from preflight.facts.services import Trackers, TrackerState
from preflight.facts.training import Training
from preflight.knowledge import versions
from preflight.model.settings import HubSettings, is_true

if TYPE_CHECKING:
    from preflight.system.web import Reply

ONLINE_MODES = (None, "online", "shared")
WANDB_KEY_FLAG = r"wandb[\w.-]*[ =][\w-]{40}"  # as OpenRLHF's `--use_wandb KEY`
PROXY_WANTS_LOGIN = 407


@probe
def trackers(
    training: Training,
    job: Job,
    settings: HubSettings,
    python: PythonEnv,
    script: Script | None,
    options: Options,
    deadline: Deadline,
) -> Trackers:
    """Find the trackers that will go online, and contact the server of each that has a key."""
    if job.node_rank:  # only the first rank logs
        return Trackers()
    in_script = {tracker.name: tracker for tracker in script.trackers} if script else {}
    named = {*_reported(training, python), *in_script}
    if not named:
        return Trackers()
    urls = {}
    from preflight.probes._tracker_settings import READERS

    for name, (distributions, read) in READERS.items():
        installed = any(distribution in python.packages for distribution in distributions)
        if not installed or named.isdisjoint((name, "all")):
            continue
        own = in_script.get(name)
        mode = own.mode if own and own.mode else training.arguments.get(f"{name}_mode")
        if mode not in ONLINE_MODES:
            continue
        if not own and _switched_off(name, settings, python):
            continue
        destination = read(settings, python)
        if not destination:
            continue
        has_key = destination.has_key or (own is not None and own.has_key) or _may_set_key(name, job, script)
        implicit = name not in named
        if name == "comet_ml" and implicit and not has_key:  # the Trainer passes over it
            continue
        state = TrackerState(name, implicit=implicit, keyless=not has_key)
        urls[state] = destination.url if has_key else ""
    return Trackers(_contact(urls, settings, options, deadline))


def _reported(training: Training, python: PythonEnv) -> tuple[str, ...]:
    """Return the Trainer's report_to, or its default."""
    if training.report_to is not None:
        return training.report_to
    by_default = training.uses_trainer and "report_to" not in training.sources
    if by_default and not versions.REPORTS_TO_NONE.holds_for(python):
        return ("all",)
    return ()


def _switched_off(name: str, settings: HubSettings, python: PythonEnv) -> bool:
    """Whether a variable that only the Trainer reads turns it off [transformers integrations/integration_utils.py]."""
    if name == "wandb":
        return is_true(settings.env.get("WANDB_DISABLED")) and not versions.REPORTS_TO_NONE.holds_for(python)
    if name == "mlflow":
        return settings.env.get("DISABLE_MLFLOW_INTEGRATION", "").upper() == "TRUE"
    return False


def _prefix(name: str) -> str:
    """Return what a tracker's variables begin with."""
    return name.removesuffix("_ml").upper() + "_"


def _may_set_key(name: str, job: Job, script: Script | None) -> bool:
    """Whether a flag or the script may give the tracker a key."""
    if name == "wandb" and re.search(WANDB_KEY_FLAG, " ".join(job.program.arguments)):
        return True
    if script is None:
        return False
    if "dotenv" in script.imports:
        return True
    own_variables = [variable for variable in script.environment if variable.startswith(_prefix(name))]
    return any(variable.endswith(("KEY", "TOKEN", "MODE")) for variable in own_variables)


def _computed_route(name: str, settings: HubSettings) -> str:
    """Return a variable for a proxy or for this tracker's server, which the script sets to a value not seen."""
    for variable in settings.computed:
        names_server = variable.startswith(_prefix(name)) and variable.endswith(("URL", "URI", "HOST", "URL_OVERRIDE"))
        if names_server or variable.upper().endswith("_PROXY"):
            return variable
    return ""


def _contact(
    urls: Mapping[TrackerState, str], settings: HubSettings, options: Options, deadline: Deadline
) -> tuple[TrackerState, ...]:
    """Ask each server whose address is known. No key is sent."""
    if options.offline:
        return tuple(state._replace(unasked="--offline is set") for state in urls)
    states = [state._replace(unasked="its server is not known") for state, url in urls.items() if not url]
    asked = {state: url for state, url in urls.items() if url}
    if asked:
        from preflight.system.web import get_anonymously, host_of

        replies = get_anonymously([*asked.values()], settings.environ, settings.user_variables, deadline)
        for (state, url), reply in zip(asked.items(), replies, strict=True):
            states.append(_with_reply(state._replace(host=host_of(url)), reply, settings))
    return tuple(states)


def _with_reply(state: TrackerState, reply: "Reply", settings: HubSettings) -> TrackerState:
    """Note what a server answered. Anything but a server's or a proxy's error shows that the way is open."""
    error = reply.error
    if reply.status >= 500 or reply.status == PROXY_WANTS_LOGIN:
        error = f"HTTP {reply.status}"
    if not reply.tried:
        return state._replace(unasked=error)
    variable = _computed_route(state.name, settings)
    if error and variable:
        return state._replace(unasked=f"the script computes {variable}")
    return state._replace(error=error)
