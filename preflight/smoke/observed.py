"""Makes a fact of what the hook saw of the job, as the script asked for it."""

import os
from typing import Any

from preflight.facts.model import CONFIG_DTYPES
from preflight.facts.observed import Observed
from preflight.facts.training import Fsdp
from preflight.smoke.attempt import SmokeAttempt
from preflight.smoke.transcript import Event, Transcript

ATTENTION = {"eager": "eager", "sdpa": "sdpa", "flash_attention_2": "flash", "flash_attention_3": "flash"}
DTYPES = {**CONFIG_DTYPES, "auto": "auto", "None": None}  # the last leaves it to transformers
OPTIMIZERS = {"torch.optim.adamw.AdamW": "adamw_torch", "torch.optim.adam.Adam": "adamw_torch"}
SHARDING: dict[str, Any] = {
    "FULL_SHARD": "full",
    "SHARD_GRAD_OP": "grad_op",
    "HYBRID_SHARD": "hybrid",
    "_HYBRID_SHARD_ZERO2": "hybrid_grad_op",
    "NO_SHARD": "none",
}
PREDICTS_TOKENS = ("ForCausalLM", "LMHeadModel")


class ObservedSetup:
    """What the first rank did before its first step."""

    def __init__(self, transcript: Transcript) -> None:
        self.events = transcript.lead().events
        self.has_stepped = bool(self.events["step"])
        self.end = self.events["step"][0]["time"] if self.has_stepped else float("inf")

    def all(self, kind: str) -> list[Event]:
        return [event for event in self.events[kind] if event["time"] <= self.end]

    def last(self, kind: str, **fields: object) -> Event:
        """Return the last such event with these fields, or an empty one."""
        matching = [event for event in self.all(kind) if fields.items() <= event.items()]
        return matching[-1] if matching else {}


def observed(attempt: SmokeAttempt) -> Observed:
    transcript = attempt.transcript
    setup = ObservedSetup(transcript)
    trained = setup.last("trained")
    name = _trained_model(setup)
    built, counted = setup.last("model", name=name), setup.last("parameters", name=name)
    arguments = setup.last("arguments") if setup.all("schedule") else {}

    load = setup.last("load", name=name)
    values = _of_load(setup, load) | _of_arguments(arguments) | _of_tuning(trained, load, counted)
    if name and _outlives_the_run(attempt, load):
        values["model"] = name
    if setup.has_stepped:
        values |= _of_strategy(setup, arguments) | _of_optimizer(setup, arguments)
        values |= _of_checkpointing(setup, values.get("strategy"))
    if not arguments and (rows := _rows_of_a_batch(setup)):
        values["micro_batch"] = rows

    batches = transcript.all("batch")
    if any(batch.get("flat") for batch in batches):  # its length is the sum of whichever rows we chose
        batches = []
    longest = max((batch["length"] for batch in batches), default=None)
    predicts_tokens = built.get("architecture", "").endswith(PREDICTS_TOKENS)
    trains_some = bool(trained) and trained["trainable"] < trained["parameters"]
    return Observed(
        values=values,
        ranks=setup.last("joined").get("ranks") if "ranks" not in attempt.changes else None,
        models=tuple(event["name"] for event in setup.all("model")),
        config=built.get("config"),
        parameters=counted.get("total"),
        trainable_parameters=counted.get("trainable") if trains_some else None,
        longest_row=longest,
        longest_is_known=_saw_the_longest(transcript, longest or 0),
        sure_length=_sure_length(transcript, batches, values.get("micro_batch")) if predicts_tokens else None,
    )


def _trained_model(setup: ObservedSetup) -> str | None:
    """Name the model that got the batches, or the only one."""
    if trained := setup.last("trained"):
        return str(trained["name"] or "")
    names = {str(event["name"]) for event in setup.all("model")}
    return names.pop() if len(names) == 1 else None


def _outlives_the_run(attempt: SmokeAttempt, load: Event) -> bool:
    """Say whether a model's name means the same outside: it is no folder that the job made, or moved to."""
    if not load.get("folder"):
        return True
    outside = attempt.launch.cwd / str(load["name"])
    return outside.is_dir() and os.path.realpath(outside) == str(load["folder"])


def _of_load(setup: ObservedSetup, load: Event) -> dict[str, Any]:
    if not load:
        return {}
    values: dict[str, Any] = {}
    cast = setup.last("cast")
    dtype = str((cast or load)["dtype"]).removeprefix("torch.")
    if dtype in DTYPES and cast.get("by_user", True) and setup.has_stepped:
        values["weights_dtype"] = DTYPES[dtype]
    if load["attention"] in list(ATTENTION):
        values["attention"] = ATTENTION[load["attention"]]
    if load["bits"]:
        values["quantization_bits"] = load["bits"]
    return values


def _of_arguments(arguments: Event) -> dict[str, Any]:
    if not arguments:
        return {}
    values = {"gradient_accumulation": arguments["gradient_accumulation_steps"]}
    if not arguments["auto_find_batch_size"]:
        values["micro_batch"] = arguments["per_device_train_batch_size"]
    for precision in ("bf16", "fp16"):
        if arguments[precision]:
            values["precision"] = precision
    if arguments["use_liger_kernel"]:
        values["fused_loss"] = True
    return values


def _of_tuning(trained: Event, load: Event, counted: Event) -> dict[str, Any]:
    if not trained:
        return {}
    if trained["lora_targets"]:
        tuning = "qlora" if load.get("bits") else "lora"
        return {"tuning": tuning, "lora_rank": trained["lora_rank"], "lora_targets": tuple(trained["lora_targets"])}
    is_counted = trained["trainable"] == trained["parameters"] or bool(counted.get("trainable"))
    if is_counted and not load.get("bits"):
        return {"tuning": "full"}
    return {}


def _of_strategy(setup: ObservedSetup, arguments: Event) -> dict[str, Any]:
    """Say how the states are divided. A Trainer that is asked for FSDP may make do with DDP on a CPU."""
    if zero := setup.last("deepspeed"):
        if zero["stage"] not in (1, 2, 3):
            return {}
        return {"strategy": f"zero{zero['stage']}", "offload": zero["offload"]}
    if fsdp := setup.last("fsdp"):
        sharding = SHARDING.get(fsdp["sharding"], "full")
        is_wrapped = fsdp["has_policy"] or len(setup.all("fsdp")) > 1
        settings = Fsdp(version=fsdp["version"], sharding=sharding, wrapped=is_wrapped)
        return {"strategy": "fsdp", "fsdp": settings, "offload": "all" if fsdp["offloads"] else "none"}
    ddp = setup.last("ddp")
    if ddp and not (ddp["asked_for_more"] or arguments.get("fsdp") or arguments.get("deepspeed")):
        return {"strategy": "ddp", "offload": "none"}
    return {}


def _of_optimizer(setup: ObservedSetup, arguments: Event) -> dict[str, Any]:
    classes = {event["name"] for event in setup.all("optimizer-class")}
    asked = str(arguments.get("optim") or "adamw_torch").lower().removeprefix("optimizernames.")
    is_plain = bool(classes) and classes <= OPTIMIZERS.keys() and asked.startswith("adamw_torch")
    return {"optimizer": asked} if is_plain else {}


def _of_checkpointing(setup: ObservedSetup, strategy: str | None) -> dict[str, Any]:
    if setup.all("checkpointed") or setup.last("trained").get("checkpointing"):
        return {"gradient_checkpointing": True}
    if strategy == "ddp":  # FSDP and DeepSpeed have kinds of their own
        return {"gradient_checkpointing": False}
    return {}


def _rows_of_a_batch(setup: ObservedSetup) -> int | None:
    """Count the rows of a hand-written loop's batch, before we thinned it. It may have cut its batches up itself."""
    batch, order = setup.last("batch", learns=True), setup.last("order", training=True)
    if not batch or batch.get("flat"):
        return None
    if order and batch["rows"] == order["kept"]:
        return int(order["rows"])
    return int(batch["rows"])


def _saw_the_longest(transcript: Transcript, longest: int) -> bool:
    """Say whether every row was measured, and the longest reached the model. A stream's rows never are."""
    orders = transcript.all("order")
    trained = [order for order in orders if order["training"]]
    evaluated = [order for order in orders if not order["training"]]
    has_evaluated = any(event["name"] == "evaluation" for event in transcript.all("stage-done"))
    if not trained or transcript.lead().steps < 2 or (has_evaluated and not evaluated):
        return False
    evaluation_is_no_longer = all(order["tokens"] and order["tokens"] <= longest for order in evaluated)
    return all(order["complete"] for order in orders) and evaluation_is_no_longer


def _sure_length(transcript: Transcript, batches: list[Event], micro_batch: int | None) -> int | None:
    """Give the longest batch's length if the real job gets to every row, and otherwise the shortest's."""
    whole = {micro_batch} | {order["kept"] for order in transcript.all("order") if order["rows"] == micro_batch}
    lengths: list[int] = [batch["length"] for batch in batches if batch["learns"] and batch["rows"] in whole]
    if not lengths:
        return None
    schedule = transcript.lead().last("schedule")
    may_stop_early = not schedule or (schedule["exact"] and bool(transcript.all("rows")))
    return min(lengths) if may_stop_early else max(lengths)
