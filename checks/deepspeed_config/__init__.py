"""deepspeed-config: the config against itself, the number of ranks and the Trainer.

Follows DeepSpeed 0.20 (runtime/config.py), accelerate 1.16 (DeepSpeedPlugin) and transformers 4.28 to 5.27
(HfTrainerDeepSpeedConfig).
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from preflight.core.findings import Finding, flagged, passed, skipped, unknown
from preflight.core.plugins import check
from preflight.core.text import listing, shorten
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv
from preflight.facts.training import DeepSpeed, Setting, Training

TOTAL, MICRO, STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
PLUGIN_SINCE = (4, 30)  # from here the Trainer hands the config to accelerate
# The keys that must equal one of the Trainer's arguments.
MIRRORED = {
    MICRO: "per_device_train_batch_size",
    STEPS: "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
}


class Expected(NamedTuple):
    """The Trainer's value for a key."""

    value: Any
    name: str
    certain: bool


@check("deepspeed-config")
def config_is_consistent(job: Job, training: Training, python: PythonEnv | None) -> Iterator[Finding]:
    """DeepSpeed's batch sizes add up, and its values agree with the Trainer's."""
    used = training.deepspeed
    if used is None or (used.config and not (used.path or used.reader)):
        yield skipped("the job has no DeepSpeed config")
        return
    if not used.config and not used.path:
        yield unknown("DeepSpeed's config was not read")
        return
    version = python and python.version("transformers")
    by_trainer = used.reader == "trainer" or (used.reader == "accelerate" and training.uses_trainer)
    by_plugin = used.reader == "accelerate" or (by_trainer and (version or PLUGIN_SINCE) >= PLUGIN_SINCE)
    expected = _expected(job, training) if by_trainer else {}
    sure = training.certain("deepspeed") and not job.framework
    findings = [
        *_refusals(used, by_plugin, sure),
        *(
            list(_batch(job, training, used, expected, by_plugin, sure))
            or _mismatches(used, expected, sure, only_batch=True)
        ),
        *_mismatches(used, expected, sure, only_batch=False),
    ]
    yield from findings or [_no_conflict(job, training, used, expected)]


def _no_conflict(job: Job, training: Training, used: DeepSpeed, expected: dict[str, Expected]) -> Finding:
    """Says what was compared, and no more."""
    fixed = [key for key in (TOTAL, *MIRRORED) if used.get(key) not in (None, "auto")]
    if not training.certain("deepspeed"):
        return passed("no conflict in the config as it was read; the job may change it")
    if TOTAL in fixed and (job.world_size is None or training.unmodelled):
        return unknown(f"{TOTAL} was not checked: the ranks that share a batch are not known")
    if expected:
        unseen = [key for key in fixed if key not in expected]
        if unseen:
            return unknown(f"the Trainer's value for {unseen[0]} was not seen")
        return passed("no conflict with the Trainer's arguments that were read")
    if all(isinstance(used.get(key), int) for key in (TOTAL, MICRO, STEPS)) and not used.get("elasticity.enabled"):
        return passed("its batch sizes add up")
    return passed("no conflict within the config")


def _name(used: DeepSpeed) -> str:
    return used.path.name if used.path else "accelerate's config" if used.reader == "accelerate" else "the config"


def _refusals(used: DeepSpeed, by_plugin: bool, sure: bool) -> Iterator[Finding]:
    name, stage = _name(used), used.get("zero_optimization.stage")
    if by_plugin and "zero_optimization" not in used.config:
        fix = f'Add to {name}:\n  "zero_optimization": {{"stage": 0}}'
        yield flagged(
            f"{name} lacks zero_optimization",
            certain=sure,
            cause="Under accelerate, that section is required.",
            fix=fix,
        )
    if isinstance(stage, int) and not 0 <= stage <= 3:
        fix = f'Choose one in {name}:\n  "stage": 3'
        yield flagged(f"{name} asks for ZeRO stage {stage}", certain=sure, cause="The stages are 0 to 3.", fix=fix)
    if used.get("fp16.enabled") is True and used.get("bf16.enabled") is True:
        fix = f'Turn one off in {name}:\n  "fp16": {{"enabled": false}}'
        yield flagged(f"{name} enables both fp16 and bf16", certain=sure, cause="DeepSpeed takes one.", fix=fix)
    if (
        used.reader == "deepspeed"
        and sure
        and (keys := [key for key in (TOTAL, MICRO, STEPS) if used.get(key) == "auto"])
    ):
        yield flagged(
            f'{name} says "auto", but nothing fills it in',
            certain=sure,
            cause=f'Only the Trainer and accelerate replace "auto". The script hands {name} to deepspeed.initialize, '
            f"which would stop at {listing(keys)}.",
            fix=f'Write a number for each "auto", as in:\n  "{keys[0]}": 1',
        )


def _batch(
    job: Job, training: Training, used: DeepSpeed, expected: dict[str, Expected], by_plugin: bool, sure: bool
) -> Iterator[Finding]:
    """DeepSpeed's own assertion, after "auto" is filled in."""
    if used.get("elasticity.enabled"):  # DeepSpeed then picks all three
        return
    name, ranks = _name(used), job.world_size
    sizes = {key: used.config.get(key, 1 if key == STEPS and by_plugin else None) for key in (TOTAL, MICRO, STEPS)}
    if sizes[TOTAL] is None and sizes[MICRO] is None:
        if sure and used.reader:
            value = '"auto"' if expected or by_plugin else 1
            cause, fix = f"DeepSpeed needs {TOTAL} or {MICRO}.", f'Add to {name}:\n  "{MICRO}": {value}'
            yield flagged(f"{name} gives no batch size", certain=True, cause=cause, fix=fix)
        return
    filled = [key for key in sizes if sizes[key] == "auto" and key in expected]
    if TOTAL in filled and (STEPS in used.config or not by_plugin):
        return  # it is the product of the Trainer's values, so only a mismatch with those can break it
    sizes |= {key: expected[key].value for key in filled}
    if not ranks or training.unmodelled or not all(isinstance(size, int | float | None) for size in sizes.values()):
        return
    total, micro, steps = _completed(sizes[TOTAL], sizes[MICRO], sizes[STEPS], ranks)
    product = micro * steps * ranks
    if total == product > 0:
        return
    repair = f'"{STEPS}": "auto"' if TOTAL in filled else f'"{TOTAL}": ' + ('"auto"' if expected else f"{product:g}")
    yield flagged(
        f"{TOTAL} is {total:g}, but {micro:g} x {steps:g} x {ranks} is {product:g}",
        certain=sure and job.min_nodes == job.nnodes and all(expected[key].certain for key in filled),
        cause=f"It must equal the micro batch ({micro:g}) x accumulation steps ({steps:g}) x ranks ({ranks}). "
        "DeepSpeed asserts that only after the model has loaded.",
        fix=f"Set in {name}:\n  {repair}",
        data={TOTAL: total, MICRO: micro, STEPS: steps, "world_size": ranks},
    )


def _completed(total: Any, micro: Any, steps: Any, ranks: int) -> tuple[float, float, float]:
    """DeepSpeed derives what is missing by integer division, and a result of 0 fails its assertion too."""
    if steps is None:
        steps = max(total // micro // ranks, 1) if total and micro else 1
    if micro is None:
        micro = max(total // ranks // steps, 1) if steps else 1
    return micro * steps * ranks if total is None else total, micro, steps


def _expected(job: Job, training: Training) -> dict[str, Expected]:
    def of(names: str, combine: Any = lambda value: value) -> Expected | None:
        found: list[Setting] = [each for name in names.split() if (each := training.argument(name))]
        known = len(found) == len(names.split()) and all(isinstance(each.value, int | float) for each in found)
        value = combine(*(each.value for each in found)) if known else None
        return Expected(value, names.split()[0], all(each.certain for each in found)) if known else None

    found = {key: of(name) for key, name in MIRRORED.items()}
    found["optimizer.params.betas"] = of("adam_beta1 adam_beta2", lambda *betas: list(betas))
    found |= {f"{half}.enabled": of(f"{half} {half}_full_eval", lambda *on: any(on)) for half in ("fp16", "bf16")}
    if job.world_size and not training.unmodelled:
        found[TOTAL] = of(f"{MIRRORED[MICRO]} {STEPS}", lambda micro, steps: micro * steps * job.world_size)
    if (steps := of("max_steps")) and steps.value > 0:
        found["scheduler.params.total_num_steps"] = steps
    if (steps := of("warmup_steps")) and isinstance(steps.value, int) and not training.arguments.get("warmup_ratio"):
        found["scheduler.params.warmup_num_steps"] = steps
    return {key: each for key, each in found.items() if each}


def _mismatches(used: DeepSpeed, expected: dict[str, Expected], sure: bool, only_batch: bool) -> Iterator[Finding]:
    values = {key: used.get(key) for key in expected if (key in (TOTAL, MICRO, STEPS)) == only_batch}
    if only_batch and used.reader == "accelerate" and STEPS in values and values[STEPS] is None:
        values[STEPS] = 1  # the plugin adds it before the Trainer compares
    wrong = {key: value for key, value in values.items() if value not in (None, "auto", expected[key].value)}
    if wrong.get(warmup := "scheduler.params.warmup_num_steps") == 1 and expected[warmup].value == 0:
        del wrong[warmup]  # newer Trainers raise 0 to 1
    if not wrong:
        return
    pairs = [f"{key} is {_json(value)}, not {_json(expected[key].value)}" for key, value in wrong.items()]
    if used.path or used.reader == "trainer":
        fix = f"Let the Trainer fill them in. In {_name(used)}:\n" + "\n".join(map(_auto, wrong))
    else:
        fix = "Give the Trainer the same:\n  " + " ".join(f"--{expected[key].name} {wrong[key]}" for key in wrong)
    yield flagged(
        shorten(f"{_name(used)} and the Trainer differ in {listing(wrong, 2)}", 90),
        certain=sure and any(expected[key].certain for key in wrong),
        cause=f"In the file, {'; '.join(pairs)} as the Trainer has it. It refuses that once the model has loaded.",
        fix=fix,
        data={key: {"deepspeed": value, "trainer": expected[key].value} for key, value in wrong.items()},
    )


def _json(value: Any) -> str:
    return shorten(json.dumps(value, default=str), 40)


def _auto(key: str) -> str:
    section, _, last = key.rpartition(".")
    return f'  "{last}": "auto"' + (f"  (under {section})" if section else "")
