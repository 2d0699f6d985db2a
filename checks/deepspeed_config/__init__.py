"""deepspeed-config: the config against itself, the number of ranks and the Trainer.

Follows DeepSpeed 0.20 (runtime/config.py), accelerate 1.16 (DeepSpeedPlugin) and transformers 4.28 to 5.27
(HfTrainerDeepSpeedConfig).
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from preflight.core.edits import DeepSpeedKey, Fix, TrainerArgument
from preflight.core.findings import Finding, flagged, passed, skipped, unknown
from preflight.core.plugins import check
from preflight.core.text import listing, shorten
from preflight.facts.declarations import KeyReview
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv
from preflight.facts.training import DeepSpeed, Training
from preflight.knowledge import versions

from .._issues import reporter
from ._trainer import BATCH_KEYS, MICRO, MIRRORED, STEPS, TOTAL, WARMUP, TrainerValue, trainer_values


class ConfigInUse(NamedTuple):
    """DeepSpeed's config, and how it reaches DeepSpeed."""

    used: DeepSpeed
    by_plugin: bool  # it goes through accelerate's DeepSpeedPlugin
    trainer: dict[str, TrainerValue]  # empty where no Trainer compares
    sure: bool  # DeepSpeed gets it as we read it

    @property
    def name(self) -> str:
        if self.used.path:
            return self.used.path.name
        if self.used.reader == "accelerate":
            return "accelerate's config"
        return "the config"


@check("deepspeed-config")
def config_is_consistent(
    job: Job, training: Training, python: PythonEnv | None, keys: KeyReview | None = None
) -> Iterator[Finding]:
    """DeepSpeed knows the config's keys, its batch sizes add up, and its values agree with the Trainer's."""
    used = training.deepspeed
    if used is None or (used.config and not used.path and not used.reader):
        yield skipped("the job has no DeepSpeed config")
        return
    if not used.config and not used.path:
        yield unknown("DeepSpeed's config was not read")
        return
    by_trainer = used.reader == "trainer" or (used.reader == "accelerate" and training.uses_trainer)
    trainer_has_plugin = by_trainer and versions.TRAINER_USES_ACCELERATE.holds_for(python)
    config = ConfigInUse(
        used=used,
        by_plugin=used.reader == "accelerate" or trainer_has_plugin,
        trainer=trainer_values(job, training) if by_trainer else {},
        sure=training.certain("deepspeed") and not job.framework,
    )

    of_the_batch = list(_batch(job, training, config))
    if not of_the_batch:  # else a mismatch would be the same fault again
        of_the_batch += _mismatches(config, [key for key in config.trainer if key in BATCH_KEYS])
    findings = [*_refusals(config), *of_the_batch]
    findings += _mismatches(config, [key for key in config.trainer if key not in BATCH_KEYS])
    for problem in keys.deepspeed_problems if keys else ():
        findings.append(flagged(problem.summary, certain=problem.certain, cause=problem.cause, fix=problem.fix))
    yield from findings
    if not findings:
        yield _no_conflict(job, training, config)


known_issues = reporter("deepspeed-config")


def _no_conflict(job: Job, training: Training, config: ConfigInUse) -> Finding:
    """Say what was compared, and no more."""
    used = config.used
    fixed = [key for key in (TOTAL, *MIRRORED) if used.get(key) not in (None, "auto")]
    if not training.certain("deepspeed"):
        return passed("no conflict in the config as it was read; the job may change it")
    if TOTAL in fixed and (job.world_size is None or training.unmodelled):
        return unknown(f"{TOTAL} was not checked: the ranks that share a batch are not known")
    if config.trainer:
        unseen = [key for key in fixed if key not in config.trainer]
        if unseen:
            return unknown(f"the Trainer's value for {unseen[0]} was not seen")
        return passed("no conflict with the Trainer's arguments that were read")
    if all(isinstance(used.get(key), int) for key in BATCH_KEYS) and not used.get("elasticity.enabled"):
        return passed("its batch sizes add up")
    return passed("no conflict within the config")


def _refusals(config: ConfigInUse) -> Iterator[Finding]:
    """Yield what DeepSpeed or accelerate refuses in the config by itself."""
    used = config.used
    if config.by_plugin and "zero_optimization" not in used.config:
        yield flagged(
            f"{config.name} lacks zero_optimization",
            certain=config.sure,
            cause="Under accelerate, that section is required.",
            fix=["Add it:", DeepSpeedKey("zero_optimization", {"stage": 0})],
        )
    stage = used.get("zero_optimization.stage")
    if isinstance(stage, int) and not 0 <= stage <= 3:
        yield flagged(
            f"{config.name} asks for ZeRO stage {stage}",
            certain=config.sure,
            cause="The stages are 0 to 3.",
            fix=["Choose one:", DeepSpeedKey("zero_optimization.stage", 3)],
        )
    if used.get("fp16.enabled") is True and used.get("bf16.enabled") is True:
        yield flagged(
            f"{config.name} enables both fp16 and bf16",
            certain=config.sure,
            cause="DeepSpeed takes one.",
            fix=["Turn one off:", DeepSpeedKey(f"{_unwanted_half(config)}.enabled", False)],
        )
    automatic = [key for key in BATCH_KEYS if used.get(key) == "auto"]
    if automatic and used.reader == "deepspeed" and config.sure:
        numbers = [DeepSpeedKey(key, _in_place_of_auto(used, key)) for key in automatic]
        yield flagged(
            f'{config.name} says "auto", but nothing fills it in',
            certain=True,
            cause=f'Only the Trainer and accelerate replace "auto". The script hands {config.name} to '
            f"deepspeed.initialize, which would stop at {listing(automatic)}.",
            fix=['Write a number for each "auto", or leave it to DeepSpeed, as in:', *numbers],
        )


def _unwanted_half(config: ConfigInUse) -> str:
    fp16 = config.trainer.get("fp16.enabled")
    if fp16 and fp16.value:
        return "bf16"
    return "fp16"


def _in_place_of_auto(used: DeepSpeed, key: str) -> int | None:
    """Return 1, or None to remove a key that DeepSpeed derives from the others."""
    if key == TOTAL and used.get(MICRO) is not None:
        return None
    if key != TOTAL and isinstance(used.get(TOTAL), int):
        return None
    return 1


def _batch(job: Job, training: Training, config: ConfigInUse) -> Iterator[Finding]:
    """Make DeepSpeed's own assertion, after "auto" is filled in."""
    used = config.used
    if used.get("elasticity.enabled"):  # DeepSpeed then picks all three
        return
    sizes: dict[str, Any] = {key: used.config.get(key) for key in BATCH_KEYS}
    plugin_adds_steps = config.by_plugin and STEPS not in used.config
    if plugin_adds_steps:
        sizes[STEPS] = 1
    if sizes[TOTAL] is None and sizes[MICRO] is None:
        if config.sure and used.reader:
            yield _no_batch_size(config)
        return

    filled = [key for key in BATCH_KEYS if sizes[key] == "auto" and key in config.trainer]
    if TOTAL in filled and not plugin_adds_steps:
        return  # it is the product of the Trainer's values, so only a mismatch with those can break it
    for key in filled:
        sizes[key] = config.trainer[key].value
    ranks = job.world_size
    are_numbers = all(isinstance(size, int | float | None) for size in sizes.values())
    if not ranks or training.unmodelled or not are_numbers:
        return
    total, micro, steps = _completed(sizes[TOTAL], sizes[MICRO], sizes[STEPS], ranks)
    product = micro * steps * ranks
    if total == product and product > 0:
        return

    if TOTAL in filled:
        repair = DeepSpeedKey(STEPS, "auto")
    elif config.trainer:
        repair = DeepSpeedKey(TOTAL, "auto")
    else:
        repair = DeepSpeedKey(TOTAL, product)
    values_are_sure = all(config.trainer[key].certain for key in filled)
    yield flagged(
        f"{TOTAL} is {total:g}, but {micro:g} x {steps:g} x {ranks} is {product:g}",
        certain=config.sure and values_are_sure and job.min_nodes == job.nnodes,
        cause=f"It must equal the micro batch ({micro:g}) x accumulation steps ({steps:g}) x ranks ({ranks}). "
        "DeepSpeed asserts that only after the model has loaded.",
        fix=["Set:", repair],
        data={TOTAL: total, MICRO: micro, STEPS: steps, "world_size": ranks},
    )


def _no_batch_size(config: ConfigInUse) -> Finding:
    can_be_filled = config.trainer or config.by_plugin
    return flagged(
        f"{config.name} gives no batch size",
        certain=True,
        cause=f"DeepSpeed needs {TOTAL} or {MICRO}.",
        fix=["Add one:", DeepSpeedKey(MICRO, "auto" if can_be_filled else 1)],
    )


def _completed(total: Any, micro: Any, steps: Any, ranks: int) -> tuple[float, float, float]:
    """Derive what is missing as DeepSpeed does, by integer division. A result of 0 fails its assertion too."""
    if steps is None:
        steps = 1
        if total and micro:
            steps = max(total // micro // ranks, 1)
    if micro is None:
        micro = 1
        if steps:
            micro = max(total // ranks // steps, 1)
    if total is None:
        total = micro * steps * ranks
    return total, micro, steps


def _mismatches(config: ConfigInUse, keys: list[str]) -> Iterator[Finding]:
    """Yield one finding for those of the keys in which the config and the Trainer differ."""
    used, trainer = config.used, config.trainer
    wrong = {}
    for key in keys:
        value = used.get(key)
        if key == STEPS and value is None and used.reader == "accelerate":
            value = 1  # the plugin adds it before the Trainer compares
        if key == WARMUP and value == 1 and trainer[key].value == 0:
            continue  # newer Trainers raise 0 to 1
        if value not in (None, "auto", trainer[key].value):
            wrong[key] = value
    if not wrong:
        return

    fix: Fix
    if used.path or used.reader == "trainer":
        fix = ["Let the Trainer fill them in:", *[DeepSpeedKey(key, "auto") for key in wrong]]
    else:
        fix = ["Give the Trainer the same:", *[TrainerArgument(trainer[key].argument, wrong[key]) for key in wrong]]
    pairs = [f"{key} is {_json(value)}, not {_json(trainer[key].value)}" for key, value in wrong.items()]
    yield flagged(
        shorten(f"{config.name} and the Trainer differ in {listing(wrong, 2)}", 90),
        certain=config.sure and any(trainer[key].certain for key in wrong),
        cause=f"In the file, {'; '.join(pairs)} as the Trainer has it. It refuses that once the model has loaded.",
        fix=fix,
        data={key: {"deepspeed": value, "trainer": trainer[key].value} for key, value in wrong.items()},
    )


def _json(value: Any) -> str:
    return shorten(json.dumps(value, default=str), 40)
