"""The experiment trackers that the job will start: whether each has a key, and whether its server answers."""

import re
from collections.abc import Mapping

from preflight.core.plugins import probe
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv
from preflight.facts.request import Deadline, Options
from preflight.facts.script import Script
from preflight.facts.services import Trackers, TrackerState
from preflight.facts.training import Training
from preflight.model.settings import HubSettings, is_true
from preflight.probes._tracker_settings import READERS

REPORTS_TO_NONE = (5,)  # before this transformers, report_to is every tracker that is installed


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
    if job.node_rank:  # only the first rank logs
        return Trackers()
    own = {tracker.name: tracker for tracker in script.trackers} if script else {}
    named = {*_reported(training, settings), *own}
    urls = {}
    for name, (distributions, read) in READERS.items():
        version = next(filter(None, map(python.version, distributions)), None)
        tracker = own.get(name)
        mode = (tracker and tracker.mode) or training.arguments.get(f"{name}_mode")
        if version is None or not named & {name, "all"} or mode not in (None, "online", "shared"):
            continue
        if name not in own and _switched_off(name, settings):
            continue
        if plan := read(settings, version):
            keyed = plan.keyed or bool(tracker and tracker.has_key) or _may_set_key(name, job, script)
            if keyed or name in named or name != "comet_ml":  # the Trainer passes over a Comet that has no key
                urls[TrackerState(name, implicit=name not in named, keyless=not keyed)] = plan.url if keyed else ""
    return Trackers(_contact(urls, settings, options, deadline))


def _reported(training: Training, settings: HubSettings) -> tuple[str, ...]:
    if training.report_to is not None:
        return training.report_to
    by_default = training.uses_trainer and "report_to" not in training.sources
    return ("all",) if by_default and (settings.transformers or REPORTS_TO_NONE) < REPORTS_TO_NONE else ()


def _switched_off(name: str, settings: HubSettings) -> bool:
    """By a variable that only the Trainer reads [transformers integrations/integration_utils.py]."""
    if name == "wandb":
        return is_true(settings.env.get("WANDB_DISABLED")) and (settings.transformers or ()) < REPORTS_TO_NONE
    return name == "mlflow" and settings.env.get("DISABLE_MLFLOW_INTEGRATION", "").upper() == "TRUE"


def _may_set_key(name: str, job: Job, script: Script | None) -> bool:
    """From a flag, as OpenRLHF's `--use_wandb KEY`, or from the script."""
    if re.search(r"wandb[\w.-]*[ =][\w-]{40}", " ".join(job.program.arguments)) and name == "wandb":
        return True
    if script is None:
        return False
    prefix = name.removesuffix("_ml").upper() + "_"
    keys = (each for each in script.environment if each.startswith(prefix) and each.endswith(("KEY", "TOKEN", "MODE")))
    return "dotenv" in script.imports or any(keys)


def _computed_route(name: str, settings: HubSettings) -> str:
    """A proxy or a server of this tracker's that the script sets to a value which was not seen."""
    prefix = name.removesuffix("_ml").upper() + "_"
    for variable in settings.computed:
        names_server = variable.startswith(prefix) and variable.endswith(("URL", "URI", "HOST", "URL_OVERRIDE"))
        if names_server or variable.upper().endswith("_PROXY"):
            return variable
    return ""


def _contact(
    urls: Mapping[TrackerState, str], settings: HubSettings, options: Options, deadline: Deadline
) -> tuple[TrackerState, ...]:
    """No key is sent: any answer but a server's error shows that the way is open."""
    asked = {} if options.offline else {state: url for state, url in urls.items() if url}
    reason = "--offline is set" if options.offline else "its server is not known"
    states = [state._replace(unasked=reason) for state in urls if state not in asked]
    if asked:
        from preflight.system.web import get_anonymously, host_of

        replies = get_anonymously([*asked.values()], settings.environ, settings.user_variables, deadline)
        for (state, url), reply in zip(asked.items(), replies, strict=True):
            error = reply.error or (f"HTTP {reply.status}" if reply.status >= 500 or reply.status == 407 else "")
            state = state._replace(host=host_of(url))
            if not reply.tried:
                state = state._replace(unasked=error)
            elif error and (variable := _computed_route(state.name, settings)):
                state = state._replace(unasked=f"the script computes {variable}")
            else:
                state = state._replace(error=error)
            states.append(state)
    return tuple(states)
