"""The keys of DeepSpeed's config that must agree with the Trainer [transformers, HfTrainerDeepSpeedConfig]."""

from typing import Any, NamedTuple

from preflight.facts.job import Job
from preflight.facts.training import Training

TOTAL = "train_batch_size"
MICRO = "train_micro_batch_size_per_gpu"
STEPS = "gradient_accumulation_steps"
BATCH_KEYS = (TOTAL, MICRO, STEPS)
WARMUP = "scheduler.params.warmup_num_steps"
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


class TrainerValue(NamedTuple):
    """The Trainer's value for a key."""

    value: Any
    argument: str  # the one that it comes from, or the first of two
    certain: bool

    def combined(self, other: "TrainerValue", value: Any) -> "TrainerValue":
        return TrainerValue(value, self.argument, self.certain and other.certain)


def trainer_values(job: Job, training: Training) -> dict[str, TrainerValue]:
    """Return the Trainer's value for each key whose arguments were seen."""
    values = {}
    for key, argument in MIRRORED.items():
        number = _number(training, argument)
        if number:
            values[key] = number

    beta1 = _number(training, "adam_beta1")
    beta2 = _number(training, "adam_beta2")
    if beta1 and beta2:
        values["optimizer.params.betas"] = beta1.combined(beta2, [beta1.value, beta2.value])

    for half in ("fp16", "bf16"):
        in_training = _number(training, half)
        in_evaluation = _number(training, f"{half}_full_eval")
        if in_training and in_evaluation:
            enabled = bool(in_training.value or in_evaluation.value)
            values[f"{half}.enabled"] = in_training.combined(in_evaluation, enabled)

    micro = values.get(MICRO)
    steps = values.get(STEPS)
    if micro and steps and job.world_size and not training.unmodelled:
        values[TOTAL] = micro.combined(steps, micro.value * steps.value * job.world_size)

    max_steps = _number(training, "max_steps")
    if max_steps and max_steps.value > 0:
        values["scheduler.params.total_num_steps"] = max_steps
    warmup = _number(training, "warmup_steps")
    if warmup and isinstance(warmup.value, int) and not training.arguments.get("warmup_ratio"):
        values[WARMUP] = warmup
    return values


def _number(training: Training, argument: str) -> TrainerValue | None:
    """Return one of the Trainer's arguments, if it was seen to be a number or a truth value."""
    setting = training.argument(argument)
    if setting is None or not isinstance(setting.value, int | float):
        return None
    return TrainerValue(setting.value, argument, setting.certain)
