"""Makes facts of what the hook saw: the job as the script asked for it, and whether it learns."""

from typing import Any

from preflight.facts.model import CONFIG_DTYPES
from preflight.facts.observed import Observed
from preflight.facts.smoke import Learning, Update
from preflight.smoke.attempt import Attempt
from preflight.smoke.transcript import Event, Transcript, batch_of

ATTENTION = {"eager": "eager", "sdpa": "sdpa", "flash_attention_2": "flash", "flash_attention_3": "flash"}


def observed(attempt: Attempt) -> Observed:
    transcript = attempt.transcript
    lead = transcript.lead()
    loads = lead.events["load"]
    trained, counted = lead.last("trained"), lead.last("parameters")
    batches = [event for event in transcript.all("batch") if event["learns"]]
    values = _of_load(loads[0]) if loads else {}
    values |= _of_arguments(lead.last("arguments")) | _of_model(trained, values)
    if batches and "micro_batch" not in values and "rows" not in attempt.changes:
        values["micro_batch"] = max(batch["rows"] for batch in batches)

    orders = [event for event in transcript.all("order") if event["training"]]
    ranks = lead.last("joined").get("ranks")
    return Observed(
        values=values,
        ranks=ranks if "ranks" not in attempt.changes else None,
        models=tuple(dict.fromkeys(str(load["name"]) for load in loads if load["name"])),
        parameters=counted.get("total"),
        trainable_parameters=counted.get("trainable"),
        trainable_share=trained["trainable"] / trained["parameters"] if trained.get("parameters") else None,
        longest_row=max((batch["length"] for batch in batches), default=None),
        longest_is_known=bool(orders) and all(event["complete"] for event in orders) and lead.steps >= 2,
    )


def _of_load(load: Event) -> dict[str, Any]:
    values = {
        "model": load["name"],
        "weights_dtype": {**CONFIG_DTYPES, "auto": "auto"}.get(str(load["dtype"]).removeprefix("torch.")),
        "attention": ATTENTION.get(str(load["attention"])),
    }
    if load["four_bits"] or load["eight_bits"]:
        values["quantization_bits"] = 4 if load["four_bits"] else 8
    return {name: value for name, value in values.items() if value is not None}


def _of_arguments(arguments: Event) -> dict[str, Any]:
    if not arguments:
        return {}
    values = {
        "micro_batch": arguments["per_device_train_batch_size"],
        "gradient_accumulation": arguments["gradient_accumulation_steps"],
    }
    for precision in ("bf16", "fp16"):
        if arguments[precision]:
            values["precision"] = precision
    return values


def _of_model(trained: Event, loaded: dict[str, Any]) -> dict[str, Any]:
    if not trained:
        return {}
    values = {"gradient_checkpointing": trained["checkpointing"]}
    if trained["lora_targets"]:
        values["tuning"] = "qlora" if "quantization_bits" in loaded else "lora"
        values |= {"lora_rank": trained["lora_rank"], "lora_targets": tuple(trained["lora_targets"])}
    elif trained["trainable"] == trained["parameters"]:
        values["tuning"] = "full"
    return values


def learning(transcript: Transcript) -> Learning:
    lead = transcript.lead()
    lengths = {}
    for rank, process in enumerate(transcript.ranks()):
        loaders = process.events["loader"]
        if loaders and loaders[0]["batches"] is not None and not process.events["uneven"]:
            lengths[rank] = loaders[0]["batches"]
    return Learning(
        batches=tuple(batch_of(event) for event in transcript.all("batch") if event["learns"]),
        losses=tuple(event["value"] for event in lead.events["loss"]),
        updates=tuple(Update(*(event[name] for name in Update._fields)) for event in transcript.all("update")),
        has_optimizer=bool(lead.events["optimizer"]),
        generates=bool(lead.events["generated"]),
        tokenised=_tokenised(transcript),
        loader_lengths=lengths,
    )


def _tokenised(transcript: Transcript) -> tuple[tuple[int, int], ...]:
    """Return the tokens that each row keeps and loses: to the tokenizer, or to TRL, which cuts it later."""
    arguments = transcript.lead().last("arguments")
    limit = arguments.get("max_length") or arguments.get("max_seq_length")
    if arguments.get("packing"):
        return ()
    rows = []
    for event in transcript.all("tokenised"):
        for at, tokens in enumerate(event["kept"]):
            kept = min(tokens, limit) if isinstance(limit, int) and event["by_trl"] else tokens
            rows.append((kept, event["lost"][at] + tokens - kept))
    return tuple(rows)
