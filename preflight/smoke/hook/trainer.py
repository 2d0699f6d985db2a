"""Stops transformers' Trainer after two steps, once it has made each evaluation and save that the real job would."""

from __future__ import annotations

import copy
import importlib
import math
from collections.abc import Callable
from typing import Any

from . import batches, events, loaders, rows, sizes, stages
from .patching import after_import, guarded, wrap
from .plan import PLAN
from .steps import STEPS, count_step, done

MOST_ACCUMULATED = 2
STAGES = {
    "evaluate": "evaluation",
    "predict": "evaluation",
    "_evaluate": "evaluation",
    "_determine_best_metric": "evaluation",
    "_save_checkpoint": "save",
    "save_model": "save",
    "_load_best_model": "end",
}


class Run:
    """One call of `Trainer.train`."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.accumulated = trainer.args.gradient_accumulation_steps
        self.first_step = 0
        self.real_steps = 0
        self.due: dict[str, int] = {}  # the step of the real job's first "evaluation" and "save"
        self.stopped = False


_runs: list[Run] = []


def install() -> None:
    after_import("transformers.trainer", _patch_trainer)
    after_import(
        "transformers.trainer_callback", lambda module: wrap(module.CallbackHandler, "call_event", _call_event)
    )


def _patch_trainer(module: Any) -> None:
    for function, stage in STAGES.items():
        stages.mark(module.Trainer, function, stage)
    wrap(module.Trainer, "train", _train)
    wrap(module.Trainer, "training_step", _training_step)


def _train(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = Run(trainer)
    _runs.append(run)
    done.driven = True
    try:
        result = original(trainer, *args, **kwargs)
    finally:
        _runs.pop()
        done.driven = bool(_runs)
        trainer.args.gradient_accumulation_steps = run.accumulated
    stages.reach("end")
    return result


def _training_step(
    original: Callable[..., Any], trainer: Any, /, model: Any, inputs: Any, *args: Any, **kw: Any
) -> Any:
    done.watched_by_trainer = hasattr(inputs, "keys") and "input_ids" in inputs
    if done.watched_by_trainer:
        batches.record(model, inputs, learns=True)
    return original(trainer, model, inputs, *args, **kw)


def _call_event(original: Callable[..., Any], handler: Any, event: str, /, *rest: Any, **kwargs: Any) -> Any:
    """Let the job's callbacks decide what comes next, and then have the last word."""
    is_ours = bool(_runs) and _runs[-1].trainer.callback_handler is handler
    if is_ours and event == "on_step_end":
        count_step()  # DeepSpeed may have left this one out
    control = original(handler, event, *rest, **kwargs)
    if is_ours and event in HANDLERS:
        with guarded(event):
            HANDLERS[event](_runs[-1], rest[0], rest[1], control)
    return control


def _begin(run: Run, args: Any, state: Any, control: Any) -> None:
    run.first_step = state.global_step
    run.real_steps = _real_steps(args, state)
    run.due = _first_due(args, state, run.real_steps)
    events.record("schedule", steps=run.real_steps, exact=args.max_steps > 0, accumulated=run.accumulated, due=run.due)
    stages.reach("training")
    loaders.expected.batches = None
    if args.max_steps > 0 and not events.has_changed("rows"):
        loaders.expected.batches = args.max_steps * run.accumulated * _times_as_many_ranks(args)
    loaders.expected.first_invalid_row = lambda dataset: _first_invalid_row(dataset, run.trainer.model)
    if PLAN.cut_steps and run.accumulated > MOST_ACCUMULATED and _follows_its_arguments(run.trainer):
        args.gradient_accumulation_steps = MOST_ACCUMULATED
        events.changed("steps", f"{MOST_ACCUMULATED} batches in a step, not {run.accumulated}")


def _follows_its_arguments(trainer: Any) -> bool:
    """Whether the loop itself decides when to step, as since transformers 4.46, and doesn't plan around the number."""
    return hasattr(trainer, "get_batch_samples") and not hasattr(trainer.args, "num_generations")


def _times_as_many_ranks(args: Any) -> int:
    return max((PLAN.job_ranks or 0) // int(args.world_size), 1)


def _real_steps(args: Any, state: Any) -> int:
    """Estimate how many steps the real job takes, with all its rows and ranks."""
    if args.max_steps > 0:
        return int(args.max_steps)
    return math.ceil(int(state.max_steps) / rows.share / _times_as_many_ranks(args))


def _first_due(args: Any, state: Any, last: int) -> dict[str, int]:
    """Ask this release's own rules at which step the real job first evaluates and saves. 0 is after an epoch."""
    library = importlib.import_module("transformers.trainer_callback")
    later = copy.copy(state)
    later.max_steps, later.epoch = last, float(args.num_train_epochs)
    intervals = [_interval(args, state, name, last) for name in ("eval_steps", "save_steps")]
    later.eval_steps, later.save_steps = intervals
    delayed = math.ceil((args.eval_delay or 0) / intervals[0]) * intervals[0]

    due: dict[str, int] = {}
    for step in [0, *sorted(step for step in {*intervals, delayed, last} if 0 < step <= last)]:
        later.global_step = step
        flow, control = library.DefaultFlowCallback(), library.TrainerControl()
        if step:
            flow.on_step_end(args, later, control)
        else:
            flow.on_epoch_end(args, later, control)
        if control.should_evaluate:
            due.setdefault("evaluation", step)
        if control.should_save:
            due.setdefault("save", step)
    return due


def _interval(args: Any, state: Any, name: str, last: int) -> int:
    asked = getattr(args, name) or getattr(state, name) or last
    if asked < 1:  # a share of all steps
        return max(math.ceil(asked * last), 1)
    return int(asked)


def _after_step(run: Run, args: Any, state: Any, control: Any) -> None:
    has_had_enough = PLAN.cut_steps and state.global_step - run.first_step >= STEPS
    is_last = state.global_step >= state.max_steps
    if not has_had_enough and not is_last:
        return
    if state.global_step < run.real_steps:
        events.changed("steps", f"{state.global_step - run.first_step} of {run.real_steps:,} steps")
    run.stopped = control.should_training_stop = True
    control.should_log = control.should_log or args.logging_strategy == "steps"
    control.should_evaluate = control.should_evaluate or bool(run.due.get("evaluation"))
    control.should_save = control.should_save or bool(run.due.get("save"))


def _after_epoch(run: Run, args: Any, state: Any, control: Any) -> None:
    if run.stopped and run.due.get("evaluation") == 0:  # though its delay is not over
        control.should_evaluate = True
    elif PLAN.cut_steps and not run.stopped and 0 < state.global_step < state.max_steps:  # they come after step 2
        control.should_evaluate = control.should_save = False


HANDLERS = {"on_train_begin": _begin, "on_step_end": _after_step, "on_epoch_end": _after_epoch}


def _first_invalid_row(dataset: Any, model: Any) -> int | None:
    """Find a row with an id beyond the model's embedding, or a class that its head lacks."""
    numpy = importlib.import_module("numpy")
    compute = importlib.import_module("pyarrow.compute")
    model = batches.language_model(model)
    if model is None:
        return None
    limits = {"input_ids": batches.embedding_rows(model)}
    if type(model).__name__.endswith("Classification") and model.config.num_labels > 1:
        limits["label"] = limits["labels"] = model.config.num_labels
    for name, limit in limits.items():
        if not limit or name not in dataset.column_names:
            continue
        column = dataset.data.column(name)
        owners = numpy.arange(len(column))
        if hasattr(column.type, "value_type"):
            owners = compute.list_parent_indices(column).to_numpy()
            column = compute.list_flatten(column)
        if not str(column.type).startswith("int"):
            continue
        invalid = numpy.zeros(len(dataset.data), dtype=bool)
        invalid[owners[column.fill_null(0).to_numpy() >= limit]] = True
        invalid = sizes.in_order_of(dataset, invalid)
        if invalid.any():
            return int(invalid.argmax())
    return None
