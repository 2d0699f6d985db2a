"""Makes the smoke run: a first attempt, and another where its error may be ours and our changes can be undone."""

import contextlib
import re
import time
from collections.abc import Callable
from dataclasses import replace

import psutil

from preflight.core.text import count, listing
from preflight.explain import explain_text
from preflight.facts.model import ModelFiles
from preflight.facts.observed import Observed
from preflight.facts.smoke import Crash, Diagnosis, Repository, Schedule, Smoke
from preflight.smoke import blame, fetching, launch, learning, observed
from preflight.smoke.attempt import SmokeAttempt, attempt, is_meeting
from preflight.smoke.launch import SmokeLaunch, SmokeSubject
from preflight.system.sandbox.scratch import RunFolder

MOST_FETCHES = 3
# What is cheap to undo.
FEW_STEPS = 100
FEW_ROWS = 200_000
LARGEST_ON_CPUS = 700_000_000  # parameters
BYTES_PER_PARAMETER = 24  # with its gradient, Adam's state and DDP's bucket, and some room
SLOWER = 4  # a second attempt may take so many times as long as the first
OUTPUT_LINES = 80
HOOK_FRAME = re.compile(r'(?m)^.*File "[^"]*/preflight/smoke/hook/.*\n(?:(?:\[rank\d+\]: )?    .*\n)*')


class SmokeRunner:
    """One smoke run, of one or more attempts."""

    def __init__(self, subject: SmokeSubject, end: float, show: Callable[[str], None], *, may_fetch: bool) -> None:
        self.subject = subject
        self.end = end  # on the clock of time.monotonic()
        self.show = show
        self.may_fetch = may_fetch
        self.notes: list[str] = []
        self._asked_for: set[str] = set()
        self._cleanup = contextlib.ExitStack()

    def run(self, files: ModelFiles | None) -> tuple[Smoke, Observed]:
        """Try the job. `files` is what this machine holds of its model, if that was read."""
        with self._cleanup:
            first = replace(launch.prepare(self.subject), hub_cache=files.cache if files else None)
            if files and files.download and not (files.model and files.tokenizer):
                first = self._with_fetched(first, Repository("model", files.name, files.revision)) or first
            last = self._undoing_changes(self._with_what_it_needs(first))
        return self._smoke(last), observed.observed(last)

    def _with_what_it_needs(self, start: SmokeLaunch) -> SmokeAttempt:
        """Make an attempt, and again each time that it dies for want of a model whose config we can fetch."""
        while True:
            made = attempt(start, self.end, self.show)
            wanted = self._missing_from_cache(made)
            fetched = self._with_fetched(start, wanted) if wanted and wanted.kind == "model" else None
            if fetched is None:
                return made
            start = fetched

    def _missing_from_cache(self, made: SmokeAttempt) -> Repository | None:
        wanted = made.crash.wanted if made.crash else None
        if wanted and fetching.is_on_the_hub(wanted, self.subject.environ.cwd):
            return wanted
        return None

    def _with_fetched(self, start: SmokeLaunch, model: Repository) -> SmokeLaunch | None:
        if not self.may_fetch or model.name in self._asked_for or len(self._asked_for) >= MOST_FETCHES:
            return None
        self._asked_for.add(model.name)
        cache = start.fetched
        if cache is None:
            folder = RunFolder()
            self._cleanup.callback(folder.remove)
            cache = folder.path / "hub"
        self.show(f"fetching the config of {model.name}")
        if not fetching.fetch(model, self.subject, cache, (self.end - time.monotonic()) / 3):
            return None
        self.notes.append(f"The config and tokenizer of {model.name} were fetched for this run.")
        return replace(start, fetched=cache)

    def _undoing_changes(self, first: SmokeAttempt) -> SmokeAttempt:
        """Return a second attempt with fewer changes, if the first calls for one and it comes to an end."""
        undone = self._undoable(first)
        if not undone:
            return first
        end = min(self.end, time.monotonic() + SLOWER * first.seconds)
        second = attempt(first.launch.with_plan(**undone), end, lambda stage: self.show(f"again, {stage}"))
        if second.ending in ("timed out", "too large"):
            return first
        trouble = first.crash.error.partition("\n")[0] if first.crash else "a hang"
        self.notes.append(f"It ran again with fewer of our changes, after {trouble}")
        return second

    def _undoable(self, first: SmokeAttempt) -> dict[str, object]:
        """Return the changes to the plan that take away what the trouble may depend on, where that is cheap."""
        suspects = self._suspects(first)
        if first.crash:
            diagnosis = self._diagnosis(first, first.crash)
            if self._obstacle(first, first.crash, diagnosis):
                return {}
            if not blame.is_surely_the_jobs(first.crash, diagnosis) and "miniature" in first.changes:
                suspects.append("miniature")

        transcript = first.transcript
        models = [event for event in transcript.all("model") if event["miniature"]]
        largest = _largest_real_model(first.launch)
        all_fit = all(each["weights_here"] and each["estimated_parameters"] <= largest for each in models)
        undone: dict[str, object] = {}
        if "miniature" in suspects and models and all_fit:
            undone["real_model_limit"] = largest
        if "rows" in suspects and all(event["whole"] <= FEW_ROWS for event in transcript.all("rows")):
            undone["cut_rows"] = False
        if "steps" in suspects and all(event["steps"] <= FEW_STEPS for event in transcript.all("schedule")):
            undone["cut_steps"] = False
        return undone

    def _suspects(self, made: SmokeAttempt) -> list[str]:
        if made.crash:
            return blame.suspects(made, made.crash, self._diagnosis(made, made.crash))
        return blame.suspects_of_hang(made, made.waits) if made.waits else []

    def _obstacle(self, made: SmokeAttempt, crash: Crash, diagnosis: Diagnosis) -> str:
        if not made.transcript.processes:
            return "our hook did not load in its Python"
        if wanted := self._missing_from_cache(made):
            return f"{wanted.name} is not in the cache"
        return blame.obstacle(made, crash, diagnosis, self.subject.runs_here)

    def _diagnosis(self, made: SmokeAttempt, crash: Crash) -> Diagnosis:
        """Ask `explain`. It gets one rank's traceback, since those of several may be mixed up in the output."""
        text = made.output
        if crash.traceback:
            text = text.partition("Traceback (most recent call last)")[0].rpartition("\n")[0] + "\n" + crash.traceback
        python = self.subject.python
        versions = {name: package.version for name, package in python.packages.items()} if python else None
        told = explain_text(HOOK_FRAME.sub("", text), versions=versions)
        return Diagnosis(told.cause or "unknown", told.summary, told.fix or "", told.issue)

    def _smoke(self, last: SmokeAttempt) -> Smoke:
        transcript = last.transcript
        lead = transcript.lead()
        schedule = lead.last("schedule")
        hook_errors = [event["traceback"].strip().rpartition("\n")[2] for event in transcript.all("hook-error")]
        if last.protection.left_open:
            self.notes.append(f"The sandbox has gaps here: {listing(last.protection.left_open)}.")
        smoke = Smoke(
            outcome="passed",
            ranks=lead.last("joined").get("ranks", max(len(transcript.ranks()), 1)),
            device=last.launch.plan.device,
            stages=tuple(dict.fromkeys(event["name"] for event in lead.events["stage-done"])),
            stage=transcript.stage,
            steps=lead.steps,
            schedule=Schedule(schedule["steps"], schedule["exact"], schedule["due"]) if schedule else None,
            learning=learning.learning(transcript),
            changes=last.changes,
            not_tried=self._not_tried(last),
            notes=(*self.notes, *(f"An error in our hook: {error}" for error in dict.fromkeys(hook_errors))),
            output="\n".join(HOOK_FRAME.sub("", last.output).splitlines()[-OUTPUT_LINES:]),
            folder=str(last.launch.cwd),
        )
        if last.crash:
            return self._crashed(smoke, last, last.crash)
        if last.waits:
            doubt = "the ranks never met" if is_meeting(last.waits) else self._doubt(last)
            return replace(smoke, outcome="hung", waits=last.waits, doubt=doubt)
        if last.ending == "timed out":
            return replace(smoke, outcome="unfinished", doubt="its time ran out", remedy="raise --timeout")
        if last.ending == "too large":
            remedy = "try it with a smaller batch, or on a node whose GPUs are free"
            return replace(smoke, outcome="unfinished", doubt=f"it wanted {last.refused[-1]}", remedy=remedy)
        return smoke

    def _crashed(self, smoke: Smoke, last: SmokeAttempt, crash: Crash) -> Smoke:
        diagnosis = self._diagnosis(last, crash)
        doubt = self._obstacle(last, crash, diagnosis) or self._doubt(last)
        remedy = ""
        if wanted := self._missing_from_cache(last):
            remedy = f"Fetch it, and try again:\n  {fetching.command_that_fetches(wanted, self.subject)}"
        if not crash.kinds:
            last_line = explain_text(last.output).error or last.output.strip().rpartition("\n")[2]
            crash = replace(crash, message=f"{crash.message}: {last_line}".rstrip(": "))
        return replace(smoke, outcome="crashed", crash=crash, diagnosis=diagnosis, doubt=doubt, remedy=remedy)

    def _doubt(self, last: SmokeAttempt) -> str:
        changes = [last.changes[kind][0] for kind in self._suspects(last)]
        return f"we changed the job ({'; '.join(changes)})" if changes else ""

    def _not_tried(self, last: SmokeAttempt) -> tuple[str, ...]:
        plan, job = last.launch.plan, self.subject.job
        untried = []
        if plan.device == "cpu" and self.subject.wants_gpus:
            untried.append("the GPUs")
        if job.nnodes > 1:
            untried.append(count(job.nnodes - 1, "other node"))
        elif plan.job_ranks and plan.job_ranks > plan.ranks:
            untried.append(f"all {plan.job_ranks} ranks")
        if "miniature" in last.changes:
            untried.append("the real weights")
        untried += [event["what"] for event in last.transcript.all("not-tried") if event["what"] != "CUDA"]
        if cuts := last.transcript.all("rows"):
            untried.append(f"{max(event['whole'] - event['kept'] for event in cuts):,} of the rows")
        if last.ending == "endless":
            untried.append("what follows the training loop")
        elif "steps" in last.changes:
            untried.append("later steps")
        return tuple(dict.fromkeys(untried))


def _largest_real_model(start: SmokeLaunch) -> int:
    """Return the most parameters with which the real model would fit, on every rank."""
    if start.gpus:
        return min(gpu.free or 0 for gpu in start.gpus) // BYTES_PER_PARAMETER
    for_each_rank = psutil.virtual_memory().available // 2 // start.plan.ranks
    return int(min(for_each_rank // BYTES_PER_PARAMETER, LARGEST_ON_CPUS))
