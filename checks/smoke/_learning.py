"""Warns of a job that runs, and learns nothing or the wrong thing."""

import math
from collections.abc import Iterator

from preflight.core.findings import Finding, unknown, warned
from preflight.core.text import count, listing, shorten
from preflight.facts.smoke import Learning, Smoke

LEAST_ROWS = 8  # that must have been tokenised before their share counts
RUN_WIDTH = 400  # characters of each part of a row that is shown


def findings(smoke: Smoke) -> Iterator[Finding]:
    learning = smoke.learning
    useless = _no_labels(learning) or _loss_not_finite(smoke) or _nothing_changes(smoke)
    for finding in (useless, _end_is_masked(learning), _rows_cut_short(learning), _uneven_loaders(smoke)):
        if finding:
            yield finding


def _no_labels(learning: Learning) -> Finding | None:
    batches = [batch for batch in learning.batches if batch.labels is not None]
    if len(batches) < 2 or any(batch.labels for batch in batches):
        return None
    rows = sum(batch.rows for batch in batches)
    return warned(
        f"no label survives: all are -100 in the {rows} rows that were tried",
        cause="The loss has nothing to learn from. Either the answers are cut off, or the masking finds none.",
        fix="Raise the length limit above the prompts' length, or mend the masking. --verbose shows a row.",
    )


def _loss_not_finite(smoke: Smoke) -> Finding | None:
    losses = smoke.learning.losses
    has_empty_batch = any(batch.labels == 0 for batch in smoke.learning.batches)
    if not losses or math.isfinite(losses[-1]) or has_empty_batch:
        return None
    summary = f"the loss is not finite: {listing(f'{loss:.3g}' for loss in losses[-4:])}"
    if "miniature" in smoke.changes and not math.isfinite(losses[0]):
        return unknown(f"{summary}, perhaps for the miniature's random weights")
    return warned(
        summary,
        cause="One step with such a loss turns the weights into NaN.",
        fix="Look for a division by zero or a log of zero in the loss, and check the learning rate.",
    )


def _nothing_changes(smoke: Smoke) -> Finding | None:
    learning = smoke.learning
    updates = learning.updates
    ran_whole = smoke.outcome == "passed" and "rows" not in smoke.changes
    if ran_whole and learning.has_optimizer and len(learning.losses) > 1 and not smoke.steps:
        return warned(
            "no weight changed: the optimizer never took a step",
            cause=f"The script ended after {len(learning.losses)} or more backward passes.",
            fix="After the backward pass, call:\n  optimizer.step()",
        )
    if not updates or any(update.changed and update.has_signal for update in updates):
        return None
    if not any(update.peak_rate for update in updates):
        return warned("no weight changed: the learning rate is 0", fix="Set a learning rate above 0.")
    if not any(update.rate for update in updates) or any(update.has_signal for update in updates):
        return None  # in a warm-up, a step may be too small to show
    if not any(update.has_gradients for update in updates):
        return warned(
            f"no weight changed in {count(smoke.steps, 'step')}: the optimizer's parameters have no gradients",
            cause="It holds other parameters than those that train, or their gradients are cleared before its step.",
            fix="Make the optimizer after the last change to the model, and call zero_grad() after step().",
        )
    if learning.generates or ("miniature" in smoke.changes and not learning.batches):
        return None
    return warned(
        f"no weight learnt anything in {count(smoke.steps, 'step')}: every gradient is 0",
        cause="The loss does not depend on the weights that are trained.",
        fix="Check that the loss is made of the model's output, and that the labels are not all masked.",
    )


def _end_is_masked(learning: Learning) -> Finding | None:
    batches = learning.batches
    ends = sum(batch.ends for batch in batches)
    if ends < 2 or any(batch.ends_learnt for batch in batches):
        return None
    fix = "Keep the label of the end-of-text token that follows each answer."
    if any(batch.pads_with_end for batch in batches):
        fix = (
            "It is also the pad token, which the collator masks by its id. Pad with another:\n"
            '  tokenizer.add_special_tokens({"pad_token": "<|pad|>"})\n'
            "  model.resize_token_embeddings(len(tokenizer))"
        )
    return warned(
        f"the end-of-text token (EOS) ends {ends} rows, but its label is always masked",
        cause="The model would never learn to stop.",
        fix=fix,
    )


def _rows_cut_short(learning: Learning) -> Finding | None:
    rows = learning.tokenised
    cut = [(kept, lost) for kept, lost in rows if lost]
    if len(rows) < LEAST_ROWS or 2 * len(cut) <= len(rows):
        return None
    limit = max(kept for kept, _ in cut)
    longest = max(kept + lost for kept, lost in cut)
    return warned(
        f"most rows are cut short: {len(cut) / len(rows):.0%} of the first are truncated to {limit:,} tokens",
        cause=f"They have up to {longest:,} tokens, and the model never sees how they end.",
        fix="Raise the length limit (max_length), or split the rows.",
        data={"limit": limit, "longest": longest},
    )


def _uneven_loaders(smoke: Smoke) -> Finding | None:
    lengths = smoke.learning.loader_lengths
    is_as_in_the_real_job = not smoke.changes.keys() & {"rows", "ranks"}
    if len(set(lengths.values())) < 2 or smoke.outcome != "passed" or "steps" not in smoke.changes:
        return None
    summary = f"the ranks have different numbers of batches: {listing(lengths.values())}"
    if not is_as_in_the_real_job:
        return unknown(f"{summary}, perhaps for our fewer rows or ranks")
    return warned(
        summary,
        cause="At the end of the first epoch, the job would hang: some ranks wait in a step that others never take.",
        fix="Share the rows out with a DistributedSampler, or stop every rank at the shortest.",
    )


def row_as_the_loss_sees_it(learning: Learning) -> str:
    runs = next((batch.row for batch in learning.batches if batch.row), ())
    parts = []
    for is_learnt, text in runs:
        text = shorten(text, RUN_WIDTH)
        parts.append(text if is_learnt else f"[[{text}]]")
    return "".join(parts)
