"""launch: the command itself can start, and outlive its terminal."""

from collections.abc import Iterator

from preflight.core.findings import Finding, flagged, passed, unknown, warned
from preflight.core.plugins import check
from preflight.core.text import listing, quote
from preflight.facts.command import Command, Problem
from preflight.facts.declarations import KeyReview
from preflight.facts.host import Login
from preflight.facts.job import Job, Launch
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.job.schedulers import SCHEDULERS

from .._issues import reporter

known_issues = reporter("launch")


@check("launch")
def launcher_accepts(
    command: Command, launch: Launch, script: Script | None, keys: KeyReview | None = None
) -> Iterator[Finding]:
    """The launcher, its script and its config files exist, and it accepts its own flags."""
    faults = list(_findings(launch.problems, script))
    yield from faults
    job = launch.job
    if job and not job.launcher.known and _takes_a_script(command):
        yield _script_not_run(command)
    elif command.elsewhere:
        yield _runs_elsewhere(command)
    elif job is None:
        return
    elif job.launcher.known:
        if not faults:
            yield passed(_what_was_read(job), notes=_key_notes(keys))
    elif job.doubt:
        yield _script_not_run(command)
    elif command.inner:
        name = command.inner[0].rpartition("/")[2]
        yield unknown(f"{name} is not a launcher that we know", fix="pass --nproc-per-node")


@check("launch")
def settings_are_read(training: Training, script: Script | None) -> Iterator[Finding]:
    # Apart from the launcher's own problems, since a launcher that refuses to start leaves no `Training`.
    yield from _findings(training.problems, script)


@check("launch")
def keys_are_declared(keys: KeyReview | None) -> Iterator[Finding]:
    if keys:
        yield from _findings(keys.problems, None)


@check("launch")
def survives_logout(command: Command, launch: Launch, login: Login) -> Iterator[Finding]:
    job = launch.job
    under_nohup = "nohup" in command.wrappers or login.ignores_hangup
    gets_the_hangup = login.terminal and "setsid" not in command.wrappers
    if job and job.dies_of_hangup and under_nohup and gets_the_hangup:
        yield warned(
            f"nohup doesn't protect {job.launcher.name} from a logout",
            cause="It runs torch's elastic agent, which sets its own SIGHUP handler, so closing the terminal ends "
            "the job.",
            fix=f"Run it inside tmux, or in a session of its own:\n  setsid nohup {quote(command.inner[0])} ...",
        )


def _takes_a_script(command: Command) -> bool:
    return any(scheduler.submit in command.wrappers for scheduler in SCHEDULERS.values())


def _script_not_run(command: Command) -> Finding:
    words = command.words if _takes_a_script(command) else command.inner
    shown = [quote(word) for word in words[:2]]
    if words[2:]:
        shown.append("...")
    fix = f"  preflight check --intercept -- {' '.join(shown)}"
    if not _takes_a_script(command):
        fix += f"\nOr as the script runs for real:\n  preflight run --intercept -- {' '.join(shown)}"
    return unknown(
        "the launcher inside the shell script was not seen",
        cause="To check each launch that the script makes, in a sandbox:",
        fix=fix,
    )


def _runs_elsewhere(command: Command) -> Finding:
    advice = "Put preflight where the job runs, just before the launcher"
    if command.inner:
        wrappers = [quote(word) for word in command.words[: command.start]]
        line = " ".join([*wrappers, "preflight run --", quote(command.inner[0]), "..."])
    else:
        advice += ", in the script that it starts"
        line = "preflight run -- torchrun ..."
    return unknown(
        f"behind {command.elsewhere}, this machine says nothing of the job",
        cause=f"{advice}:",
        fix=f"  {line}",
        data={"elsewhere": command.elsewhere},
    )


def _what_was_read(job: Job) -> str:
    if job.framework:
        return f"no fault was seen in {job.framework}'s launch; not all of its settings were checked"
    if not job.launcher.starts_ranks:
        return "plain python has no launcher's flags to get wrong"
    return f"no fault was seen in {job.launcher.name}'s own flags"


def _key_notes(keys: KeyReview | None) -> tuple[str, ...]:
    notes = []
    if keys and keys.checked:
        notes.append(f"Names were compared with the installed source of: {listing(keys.checked)}.")
    if keys and keys.unchecked:
        notes.append(f"Not compared, since no closed list of names was found: {listing(keys.unchecked)}.")
    return tuple(notes)


def _findings(problems: tuple[Problem, ...], script: Script | None) -> Iterator[Finding]:
    """A finding for each problem, but for those about a flag that the script declares as its own."""
    declared = script.declared if script else frozenset()
    for problem in problems:
        if problem.flag[2:].replace("-", "_") not in declared:
            yield flagged(problem.summary, certain=problem.certain, cause=problem.cause, fix=problem.fix)
