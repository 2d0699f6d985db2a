"""The tokenizer, the model and its adapters fit each other."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from preflight.core.edits import Edit
from preflight.core.findings import Finding, flagged, passed, warned
from preflight.core.plugins import check
from preflight.core.text import closest, listing
from preflight.facts.inputs import Data, DataSource, Inputs, ModuleNames, Tokenizer, TokenizerUse
from preflight.facts.model import Model
from preflight.facts.python import PythonEnv
from preflight.facts.shape import Shape
from preflight.facts.training import Training
from preflight.knowledge import versions

# The models that look positions up in a table, with the rows of it that no token gets.
POSITION_TABLES = {
    **dict.fromkeys(("gpt2", "gpt_neo", "gpt_bigcode", "gptj", "codegen", "opt", "biogpt", "bart", "mbart"), 0),
    **dict.fromkeys(("bert", "distilbert", "electra", "albert"), 0),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), 2),
}
# Modules that a checkpoint need not hold, since they are tied or new.
HEADS = {"lm_head", "embed_tokens", "score", "classifier", "pre_classifier", "qa_outputs", "v_head", "summary"}
OTHER_HEADS = {"decoder", "dense", "out_proj", "proj_out"}  # those of encoders and encoder-decoders
DECODERS_WITHOUT_PAD_ID = ("gpt2", "gptj", "gpt_neo", "llama", "mistral", "mixtral", "qwen2", "qwen3")
RESIZE = "Make room after the model is loaded:\n  model.resize_token_embeddings(len(tokenizer))"


@check("tokenizer")
def tokenizer(
    use: TokenizerUse,
    tokenizer: Tokenizer,
    training: Training,
    model: Model | None,
    data: Data | None,
    python: PythonEnv | None,
) -> Iterator[Finding]:
    """The tokenizer, the model and its adapters fit each other."""
    findings = []
    if use.pads and tokenizer.has_pad_token is False:
        findings.append(flagged(use.pads.summary, certain=use.pads.certain, cause=use.pads.cause, fix=use.pads.fix))
    if use.masks and tokenizer.has_mask_token is False:
        findings.append(flagged(use.masks.summary, certain=use.masks.certain, cause=use.masks.cause, fix=use.masks.fix))
    if use.classifies and model and training.seen("model"):
        findings += _lacking_pad_id(use, model, training)
    if use.keeps_template and tokenizer.has_template is False and versions.NO_DEFAULT_CHAT_TEMPLATE.holds_for(python):
        findings += _lacking_template(use, data, versions.NO_DEFAULT_CHAT_TEMPLATE.surely_holds_for(python))
    if model and training.seen("model") and use.keeps_embedding and "auto_map" not in model.config:
        findings += _beyond_embedding(use, tokenizer, model, training)
        findings += _beyond_positions(use, model, data, python)
    yield from findings or [passed("the tokenizer has what the job is seen to need")]


def _lacking_pad_id(use: TokenizerUse, model: Model, training: Training) -> Iterator[Finding]:
    """Warn of a decoder that classifies by each row's last token, and can't tell that from padding."""
    is_decoder = model.config.get("model_type") in DECODERS_WITHOUT_PAD_ID and "auto_map" not in model.config
    has_batches = training.seen("micro_batch") and training.micro_batch > 1
    if is_decoder and has_batches and model.config.get("pad_token_id") is None:
        yield warned(
            f"the config of {model.name} has no pad_token_id",
            cause='The classifier would stop with "Cannot handle batch sizes > 1 if no padding token is defined".',
            fix=f"Set it after {use.classifies}:\n  model.config.pad_token_id = tokenizer.pad_token_id",
        )


def _lacking_template(use: TokenizerUse, data: Data | None, version_is_seen: bool) -> Iterator[Finding]:
    summary = f"the tokenizer of {use.name} has no chat template"
    instruct = "Start from the model's instruct variant, or put a chat_template.jinja beside its tokenizer."
    if use.applies_template:
        yield warned(summary, cause=f"apply_chat_template would stop in {use.applies_template}.", fix=instruct)
        return
    for source, sample in data.samples if data else ():
        if source.templated and sample.rows and _is_chat(source, sample.rows[0][1]):
            cause = (
                f"The rows of {sample.path.name} are conversations, which the trainer can't turn into text without one."
            )
            yield flagged(
                summary, certain=use.certain and source.certain and version_is_seen, cause=cause, fix=instruct
            )
            return


def _is_chat(source: DataSource, row: Mapping[str, Any]) -> bool:
    """Whether each set of columns that the trainer could take from this row holds a conversation."""
    usable = [choice for need in source.columns for choice in need.choices if set(choice) <= row.keys()]
    return bool(usable) and all(any(_is_conversation(row[column]) for column in choice) for choice in usable)


def _is_conversation(value: object) -> bool:
    match value:
        case [{"role": _}, *_] | [{"from": _, "value": _}, *_]:
            return True
    return False


def _beyond_embedding(use: TokenizerUse, tokenizer: Tokenizer, model: Model, training: Training) -> Iterator[Finding]:
    """Warn of ids that have no row. Only the data can tell whether one occurs."""
    rows = model.config.get("vocab_size")
    if not isinstance(rows, int) or "text_config" in model.config:
        return
    effect = "The first batch that holds such a token stops with an IndexError, or a device-side assert on a GPU."
    highest, token = tokenizer.in_use
    if highest >= rows:
        example = f"The token {token!r} has the id {highest:,}. " if token else ""
        fix = "Use the tokenizer that the model was trained with."
        if not training.dialect.framework:
            fix += f" Or else: {RESIZE}"
        summary = f"the tokenizer has {tokenizer.size:,} ids, the embedding {rows:,} rows"
        yield warned(summary, cause=example + effect, fix=fix, data={"ids": tokenizer.size, "rows": rows})
    elif tokenizer.new and tokenizer.size + len(tokenizer.new) > rows:
        summary = f"the script adds {listing(map(repr, tokenizer.new), 2)}, but no row to the embedding"
        yield warned(summary, cause=f"The tokenizer fills the {rows:,} rows already. {effect}", fix=RESIZE)


def _beyond_positions(
    use: TokenizerUse, model: Model, data: Data | None, python: PythonEnv | None
) -> Iterator[Finding]:
    """Warn of a limit above the model's positions, where a row is seen to pass them."""
    reserved = POSITION_TABLES.get(str(model.config.get("model_type")))
    table = model.config.get("n_positions", model.config.get("max_position_embeddings"))
    is_absolute = model.config.get("position_embedding_type", "absolute") == "absolute"
    if reserved is None or not isinstance(table, int) or not is_absolute:
        return
    positions = table - reserved
    if use.limit is None or use.limit <= positions:
        return
    # RoBERTa gives all padding one reserved position.
    has_room_to_pad = reserved > 0 and (use.limit <= table or versions.ROBERTA_PADS_PAST_ITS_TABLE.holds_for(python))
    fills_positions = use.fills_limit and not has_room_to_pad
    reason = "Every row is filled up to that limit." if fills_positions else _long_row(use, data, positions)
    if reason:
        yield warned(
            f"the limit of {use.limit:,} tokens is above the model's {positions:,} positions",
            cause=f"{reason} The model has no position for the rest, and would stop with an IndexError.",
            fix=["Cut the rows there:", Edit("seq_len", positions)],
            data={"limit": use.limit, "positions": positions},
        )


def _long_row(use: TokenizerUse, data: Data | None, positions: int) -> str:
    """Describe the first text that has more words, and so more tokens, than there are positions."""
    if data is None or not use.keeps_long_rows:
        return ""
    for source, sample in data.samples:
        columns = {column for need in source.columns for choice in need.choices for column in choice}
        for place, row in sample.rows:
            for column in columns:
                text = row.get(column)
                if isinstance(text, str) and len(text) > positions and len(text.split()) > positions:
                    return f"{sample.path.name} has {len(text.split()):,} words on {place}."
    return ""


@check("tokenizer")
def lora_targets(
    inputs: Inputs, names: ModuleNames | None, training: Training | None, model: Model | None, shape: Shape | None
) -> Iterator[Finding]:
    """PEFT refuses targets of which none is in the model, and passes over single ones in silence."""
    if names is None or training is None or model is None or not inputs.uses_peft:
        return
    targets = training.lora_targets
    is_pattern = not all(re.fullmatch(r"[\w.]+", target) for target in targets)
    if is_pattern or not training.seen("lora_targets") or not training.seen("model"):
        return
    if inputs.targets_are_text and set(targets) <= names.weighted:
        yield warned(
            "LoRA's target_modules is one string, not a list",
            cause="PEFT takes a string for a pattern of a module's whole path, and would find no module.",
            fix=["Name them one by one:", Edit("lora_targets", targets)],
        )
        return
    # transformers renames some stored tensors as it loads them, so only a family that we know is certain.
    is_known = shape is not None and shape.modelled and "auto_map" not in model.config
    is_text_model = "vocab_size" in model.config and "vision_config" not in model.config
    linears = set(names.weighted)
    if shape and is_known:
        linears |= {linear.name.rpartition(".")[2] for linear in shape.linears}
    if not is_text_model or len(linears) < 3:
        return
    known = linears | names.every | HEADS
    if not is_known:
        known |= OTHER_HEADS
    if blocks := [target for target in targets if target.rpartition(".")[2] in names.blocks - linears - HEADS]:
        yield warned(
            f"LoRA's target {blocks[0]} is a block of layers",
            cause=f'PEFT would stop with "Target module is not supported". The layers are {listing(sorted(linears))}.',
            fix=["Name some of those, or take all:", Edit("lora_targets", "all-linear")],
        )
        return
    absent = [target for target in targets if target.rpartition(".")[2] not in known]
    if len(absent) < len(targets):
        notes = (f"PEFT passes over {listing(absent)}, which the model lacks",) if absent else ()
        yield passed("the model has modules that LoRA targets", notes=notes)
        return
    near = closest(absent[0], linears, 0.85)
    yield flagged(
        f"{model.name} has no module {' or '.join(absent[:3])} for LoRA",
        certain=is_known and bool(names.weighted) and training.seen("tuning"),
        cause=f'PEFT would stop with "Target modules not found". Its layers have {listing(sorted(linears))}.',
        fix=[f"Name {near or 'some of those'}, or take all:", Edit("lora_targets", "all-linear")],
        data={"targets": list(targets), "modules": sorted(linears)},
    )
