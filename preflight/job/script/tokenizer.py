"""What the script asks of its tokenizer. Whatever any of its lines may set, reached or not, is taken to be set."""

import ast
import re
from typing import Any

from preflight.facts.command import Problem
from preflight.facts.inputs import TokenizerUse
from preflight.job.script.evidence import ScriptEvidence
from preflight.job.script.flow import LibraryCall
from preflight.job.script.inputs import may_write_before
from preflight.job.script.values import MORE, LibraryObject, is_constant, truth

MINDS_PAD_TOKEN = (
    rb"""(?<!config)\.pad_token(_id)?\s+is\b|\bpad_token\s*=[^=]|["']pad_token"""
    rb"|add_special_tokens\((?!\s*\{[^*{}]*\}\s*\))"  # with anything but a dict that is written out
)
MINDS_TEMPLATE = rb"(?<!apply_)chat_template|setup_chat_format"
RESIZES = (
    rb"resize_\w+_embeddings|ignore_mismatched_sizes|vocab_size\s*=|set_input_embeddings|setup_chat_format|clone_chat"
)
CHANGES_POSITIONS = rb"n_positions|max_position_embeddings|model_max_length\s*\)"
COLLATORS = ("DataCollatorWithPadding", "DataCollatorForSeq2Seq", "DataCollatorForTokenClassification")
PLAIN_KEYWORDS = {
    *("use_fast", "cache_dir", "token", "trust_remote_code", "padding_side", "truncation_side", "model_max_length"),
    *("local_files_only", "add_eos_token", "add_bos_token", "add_prefix_space", "legacy", "revision"),
    *("pretrained_model_name_or_path", "pad_token"),
}


def find_use(evidence: ScriptEvidence) -> TokenizerUse | None:
    """Describe the use of the script's one tokenizer, or of the one that TRL loads for it."""
    if evidence.reader.unread or "unsloth" in evidence.reader.libraries:
        return None
    loads = [call for call in evidence.named("from_pretrained") if "Tokenizer" in call.target.name]
    if not loads:
        return _loaded_by_trl(evidence)
    load = loads[0]
    name = load.get("pretrained_model_name_or_path", 0)
    if len(loads) > 1 or load.library != "transformers" or not isinstance(name, str):
        return None
    tokenizer = load.result
    is_handed_away = any(value is tokenizer for call in evidence.calls for value in call.exposed)
    if is_handed_away or not load.keywords.keys() <= PLAIN_KEYWORDS or may_write_before(evidence, load, name):
        return None

    use = _with_trainers_limit(evidence, _plain_use(evidence, str(name), load.reach.certain))
    encodings = [call for call in evidence.calls if call.target is tokenizer]
    methods = [call for call in evidence.calls if call.target.owner is tokenizer]
    if use.limit is None and len(encodings) == 1 and isinstance(encodings[0].get("max_length"), int):
        limit = encodings[0].get("max_length")
        use = use._replace(limit=int(limit), fills_limit=encodings[0].get("padding") == "max_length")
    if _mentions(evidence, CHANGES_POSITIONS):
        use = use._replace(limit=None)
    if _may_serve_another_model(evidence, load):
        use = use._replace(keeps_embedding=False)
    if not _may_set_pad_token(evidence) and MORE not in tokenizer.attrs:
        use = use._replace(pads=_padding(evidence, load, encodings))
    templating = next((call.where for call in methods if call.name == "apply_chat_template"), "")
    added = _added_tokens([call for call in methods if call.reach.certain])
    if isinstance(load.get("pad_token"), str):
        added += (str(load.get("pad_token")),)
    return use._replace(
        applies_template=templating,
        added=added,
        fallback_pad_token=_fallback_pad_token(methods),
        masks=_masking(evidence, load),
        classifies=_classifier_without_pad_token(evidence),
    )


def _may_serve_another_model(evidence: ScriptEvidence, load: LibraryCall) -> bool:
    """Whether the script loads several models, and the tokenizer is not that of the one which it trains."""
    model = evidence.values.get("model")
    is_the_models = model is not None and model.value == load.get("pretrained_model_name_or_path", 0)
    return not is_the_models and len(evidence.named("from_pretrained")) > 2


def _loaded_by_trl(evidence: ScriptEvidence) -> TokenizerUse | None:
    trainer = evidence.trainer
    model = evidence.values.get("model")
    if trainer is None or model is None or not model.certain or not model.value:
        return None
    if trainer.get(("processing_class", "tokenizer")) is not None or evidence.model_changer:
        return None
    return _with_trainers_limit(evidence, _plain_use(evidence, model.value, trainer.reach.certain))


def _plain_use(evidence: ScriptEvidence, name: str, certain: bool) -> TokenizerUse:
    argument = evidence.arguments.get("chat_template_path")
    names_template = argument is not None and (argument.value is not None or not argument.certain)
    may_resize = names_template or bool(evidence.model_changer) or _mentions(evidence, RESIZES)
    return TokenizerUse(
        name,
        certain,
        keeps_template=not names_template and not _mentions(evidence, MINDS_TEMPLATE),
        keeps_embedding=not may_resize,
        keeps_long_rows=not evidence.named("filter", "select"),
    )


def _with_trainers_limit(evidence: ScriptEvidence, use: TokenizerUse) -> TokenizerUse:
    """Add the length at which one of TRL's trainers cuts rows."""
    for name in ("max_length", "max_seq_length"):
        limit = evidence.arguments.get(name)
        if limit and limit.certain and isinstance(limit.value, int):
            return use._replace(limit=limit.value)
    return use


def _mentions(evidence: ScriptEvidence, pattern: bytes) -> bool:
    return any(re.search(pattern, source) for source in evidence.reader.modules.sources)


def _may_set_pad_token(evidence: ScriptEvidence) -> bool:
    if _mentions(evidence, MINDS_PAD_TOKEN):
        return True
    sources = [source for source in evidence.reader.modules.sources if b"pad_token" in source]
    try:
        return any(_assigns_pad_token(node) for source in sources for node in ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return True


def _assigns_pad_token(node: ast.AST) -> bool:
    """Whether it is the target of an assignment, in any of its forms. A model's config has no say in padding."""
    if not isinstance(node, ast.Attribute) or not isinstance(node.ctx, ast.Store):
        return False
    return node.attr.endswith(("pad_token", "pad_token_id")) and not ast.unparse(node.value).endswith("config")


def _padding(evidence: ScriptEvidence, load: LibraryCall, encodings: list[LibraryCall]) -> Problem | None:
    """Find what pads with the tokenizer. TRL's trainers give it a pad token by themselves."""
    trainer = evidence.trainer
    if trainer and _collator_pads(evidence, trainer, load.result):
        trains = any(call.reach.certain and call.target.owner is trainer.result for call in evidence.named("train"))
        return _lack_of_pad_token(load, f"The Trainer's collator pads each batch ({trainer.where})", trains)
    first_of_trl = next((at for at, call in enumerate(evidence.calls) if call.name.endswith("Trainer")), None)
    for call in encodings:
        if call.get("padding") in (True, "longest", "max_length") and call in evidence.calls[:first_of_trl]:
            return _lack_of_pad_token(load, f"The script asks for padding ({call.where})", call.reach.certain)
    for loader in evidence.named("DataLoader"):
        if _is_padding_collator(evidence, loader.get("collate_fn"), load.result, loader.get("dataset", 0)):
            return _lack_of_pad_token(load, f"The loader's collator pads each batch ({loader.where})", False)
    return None


def _collator_pads(evidence: ScriptEvidence, trainer: LibraryCall, tokenizer: LibraryObject) -> bool:
    if trainer.library != "transformers" or trainer.result.cls is not None:
        return False
    collator = trainer.get("data_collator", 2)
    if trainer.result.attrs.get("data_collator", collator) is not collator:  # it is replaced afterwards
        return False
    if collator is None:  # then a Trainer that has a tokenizer takes DataCollatorWithPadding
        return trainer.get(("processing_class", "tokenizer")) is tokenizer
    return _is_padding_collator(evidence, collator, tokenizer, trainer.get("train_dataset", 3))


def _is_padding_collator(evidence: ScriptEvidence, collator: Any, tokenizer: LibraryObject, rows: Any) -> bool:
    made = next((call for call in evidence.calls if call.result is collator), None)
    if made is None or made.library != "transformers" or collator.cls or made.get("tokenizer", 0) is not tokenizer:
        return False
    if made.name == "DataCollatorForLanguageModeling":  # which stacks bare tensors of one length without padding
        return isinstance(rows, LibraryObject) and rows.library == "datasets"
    padding = made.get("padding", default=True)
    return made.name in COLLATORS and truth(padding) is True and padding != "do_not_pad"


def _lack_of_pad_token(load: LibraryCall, who: str, certain: bool) -> Problem:
    return Problem(
        summary=f"the tokenizer of {load.get('pretrained_model_name_or_path', 0)} has no pad token",
        cause=f'{who}, which stops with "Asking to pad but the tokenizer does not have a padding token".',
        fix=f"Set one after {load.where}:\n  tokenizer.pad_token = tokenizer.eos_token",
        certain=certain and load.reach.certain,
    )


def _masking(evidence: ScriptEvidence, load: LibraryCall) -> Problem | None:
    """Find a collator that masks tokens, as it does unless it is told otherwise."""
    for call in evidence.named("DataCollatorForLanguageModeling"):
        is_plain = call.library == "transformers" and not getattr(call.result, "cls", None)
        masks = call.get("tokenizer", 0) is load.result and call.get("mlm", 1, True) is True
        if is_plain and masks and not _mentions(evidence, rb"mask_token|add_special_tokens"):
            return Problem(
                summary=f"the tokenizer of {load.get('pretrained_model_name_or_path', 0)} has no mask token",
                cause=f"DataCollatorForLanguageModeling masks tokens by default, and would stop in {call.where}.",
                fix="For a model that predicts the next token, give it:\n  mlm=False",
                certain=call.reach.certain and load.reach.certain,
            )
    return None


def _classifier_without_pad_token(evidence: ScriptEvidence) -> str:
    """Say where a sequence classifier is loaded for a Trainer, unless something may give its config a pad token.

    Newer Trainers copy that of a tokenizer which they are given.
    """
    trainer = evidence.trainer
    loads = [call for call in evidence.named("from_pretrained") if "AutoModel" in call.target.name]
    if trainer is None or trainer.library != "transformers" or len(loads) != 1 or evidence.model_changer:
        return ""
    is_classifier = "ForSequenceClassification" in loads[0].target.name and loads[0].get("config") is None
    if not is_classifier or trainer.get(("processing_class", "tokenizer")) is not None:
        return ""
    return "" if _mentions(evidence, rb"pad_token_id") else loads[0].where


def _fallback_pad_token(methods: list[LibraryCall]) -> str:
    for call in methods:
        given = call.get("special_tokens_dict", 0)
        if call.name == "add_special_tokens" and not call.reach.certain and isinstance(given, dict):
            token = given.get("pad_token")
            return str(token) if isinstance(token, str) else ""
    return ""


def _added_tokens(methods: list[LibraryCall]) -> tuple[str, ...]:
    tokens: list[Any] = []
    for call in methods:
        given = call.get(("new_tokens", "special_tokens_dict"), 0)
        if call.name not in ("add_tokens", "add_special_tokens") or not is_constant(given):
            continue
        for item in given.values() if isinstance(given, dict) else [given]:
            tokens += item if isinstance(item, list | tuple) else [item]
    return tuple(str(token) for token in tokens if isinstance(token, str))
