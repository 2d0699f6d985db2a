"""Tells a crash or a hang once: when and where the real job would meet it, the error, and the fix."""

import re

from preflight.core.edits import Fix
from preflight.core.findings import Finding, failed, unknown
from preflight.core.text import listing, shorten
from preflight.facts.smoke import Crash, Smoke, Wait

from ._wording import STAGE_NAMES, done_so_far, place_in

ERROR_IN_SUMMARY = 100  # characters
ERROR_WIDTH = 1500
HANG_FIX = (
    "Every rank must make the same collective calls, in the same order. Move the call out of the branch that only "
    "some ranks take, and give all ranks as many batches. Under FSDP and DeepSpeed, a save is such a call."
)


def crash_finding(smoke: Smoke, crash: Crash) -> Finding:
    summary = _summary(crash)
    place = place_in(crash.frames, smoke.folder)
    data: dict[str, object] = {"error": crash.error, "place": place or None, "cause": smoke.diagnosis.cause}
    data["about_files"] = _may_be_about_files(crash)
    in_place = f", in {place}" if place else ""
    error = _whole_error(crash, already_said=summary)
    if smoke.remedy:
        return unknown(f"the job can't be tried: {smoke.doubt}", fix=smoke.remedy, data=data)
    if smoke.doubt:
        told = f"{_went_well(smoke)}It died{in_place}. That may be our doing: {smoke.doubt}. {error}"
        return unknown(summary, fix=told.strip(), data=data)
    clue, fix = _advice(smoke, crash)
    cause = f"{_went_well(smoke)}The real job would die {_when(smoke, crash)}{in_place}. {error}{clue}"
    return failed(summary, cause=cause.strip(), fix=fix, data=data)


def _summary(crash: Crash) -> str:
    """Name the stage and the error, or only its kind where it is too long for a row."""
    headline = f"{_what_crashes(crash)} crashes"
    error = crash.error.strip()
    if len(error) <= ERROR_IN_SUMMARY and "\n" not in error:
        return f"{headline}: {error}"
    if crash.kinds and crash.kinds[0] != "SystemExit":
        return f"{headline}: {crash.kinds[0]}"
    return headline


def _may_be_about_files(crash: Crash) -> bool:
    """Whether a file or a package that a shell script would have made first could put it right."""
    got_past_its_files = crash.stage in ("arguments", "training", "evaluation", "save", "end")
    names_one = {"OSError", "ImportError"}.intersection(crash.kinds) or re.search("file|directory", crash.message, re.I)
    return bool(names_one) or not got_past_its_files


def _what_crashes(crash: Crash) -> str:
    if crash.after_training and crash.stage in ("evaluation", "save"):
        return f"the final {crash.stage}"
    if crash.stage == "start":
        return "the job"
    return STAGE_NAMES[crash.stage]


def _went_well(smoke: Smoke) -> str:
    done = done_so_far(smoke)
    return f"{listing(['Imports', *done])} went well. " if done else ""


def _whole_error(crash: Crash, already_said: str) -> str:
    """Write the error, where the summary had no room for it, and those that led to it."""
    sentences = []
    if crash.error.strip() not in already_said:
        sentences.append(crash.error)
    for cause in crash.causes:
        if cause.partition(": ")[2].strip("'") not in crash.error:
            sentences.append(f"It was caused by {cause}")
    if crash.wanted and crash.wanted.files:
        sentences.append(f"The data was {crash.wanted.files}")
    elif crash.wanted and crash.wanted.name not in crash.error:
        sentences.append(f"It was looking for {crash.wanted.name}")
    texts = [shorten(" ".join(sentence.split()), ERROR_WIDTH) for sentence in sentences]
    return "".join(f"{text} " if text.endswith((".", "?", '."')) else f"{text}. " for text in texts)


def _when(smoke: Smoke, crash: Crash) -> str:
    """Say when the real job would get to this error."""
    schedule = smoke.schedule
    about = "" if schedule and schedule.exact else "about "
    if crash.after_training:
        return f"after {about}{schedule.steps:,} steps" if schedule else "after its last step"
    if schedule and crash.stage in schedule.due and crash.steps:
        step = schedule.due[crash.stage]
        if step == 0:
            return "after its first epoch"
        return f"at {about}step {step:,}" if step == schedule.steps else f"at step {step:,}"
    if crash.stage != "training" and not crash.steps:
        return "before its first step"
    if not crash.steps and len(smoke.learning.batches) <= smoke.ranks:
        return "at its first step"
    if crash.batch and (crash.batch.beyond_embedding or crash.batch.beyond_positions):
        return "when it reaches that row"
    return "in its first epoch" if schedule else "once it gets there"


def _advice(smoke: Smoke, crash: Crash) -> tuple[str, Fix]:
    """Return what we saw that the error doesn't say, and the fix."""
    batch = crash.batch
    looks_like_an_index = "IndexError" in crash.kinds or "RuntimeError" in crash.kinds
    if batch and looks_like_an_index and batch.beyond_embedding:
        clue = f"A row has the token id {batch.highest_id:,}, but the embedding has {batch.embedding_rows:,} rows."
        return clue, "After adding tokens, grow the embedding:\n  model.resize_token_embeddings(len(tokenizer))"
    if batch and looks_like_an_index and batch.beyond_positions and _is_about_positions(crash):
        clue = f"A row has {batch.length:,} tokens, but the model has {batch.positions:,} positions."
        return clue, f"Cut the rows where they are tokenised:\n  truncation=True, max_length={batch.positions}"
    diagnosis = smoke.diagnosis
    if crash.wanted and diagnosis.cause == "hub":  # blame has found that the name is a path
        return f"There is no folder {crash.wanted.name}.", f"Correct the path, which counts from {smoke.folder}."
    if diagnosis.cause in ("unknown", "script-error"):
        return "", "Mend that line. --verbose shows the traceback."
    return f"{diagnosis.summary[:1].upper()}{diagnosis.summary[1:]}.", diagnosis.fix


def _is_about_positions(crash: Crash) -> bool:
    """Whether a long row can be the cause. Most recent models take rows of any length."""
    assert crash.batch
    return "index" in crash.error.lower() or str(crash.batch.positions) in crash.message


def hang_finding(smoke: Smoke) -> Finding:
    by_state: dict[str, list[int]] = {}
    for wait in smoke.waits:
        by_state.setdefault(_state(wait, smoke.folder), []).append(wait.rank)
    sentences = []
    for state, ranks in by_state.items():
        subject = "rank" if len(ranks) == 1 else "ranks"
        sentences.append(f"{subject} {listing(ranks)} {state}")
    summary = f"the job hangs: {', '.join(sentences)}"
    data = {"waits": [place_in(wait.frames, smoke.folder) or None for wait in smoke.waits], "about_files": False}
    if smoke.doubt:
        return unknown(summary, fix=f"The hang may be our doing: {smoke.doubt}.", data=data)
    cause = f"{_went_well(smoke)}The real job would stand there, holding its GPUs, until its collective times out."
    if not all(wait.frames for wait in smoke.waits):
        cause += ' Over gloo it may die instead, of "Connection closed by peer".'
    return failed(summary, cause=cause, fix=HANG_FIX, data=data)


def _state(wait: Wait, folder: str) -> str:
    if not wait.frames:
        return "gone"
    calls = [frame.function for frame in wait.frames if "/torch/" in frame.path]
    public = [name for name in calls if not name.startswith("_") and name != "wrapper"]
    in_c10d = [frame.function for frame in wait.frames if frame.path.endswith("distributed_c10d.py")]
    call = (in_c10d or public[::-1] or ["a collective"])[0]
    return f"in {call} at {place_in(wait.frames, folder)}"
