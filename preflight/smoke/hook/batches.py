"""Records what reaches the model: how long a batch is, which ids it holds, and what the loss sees of it."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from . import events, frames, observing, stages
from .patching import after_import, guarded, wrap
from .plan import PLAN
from .steps import JUDGED_STEPS, done

IGNORED = -100  # the label that the loss leaves out
MOST_BATCHES = 40
COUNTED_ROWS = 256  # that the tokenizer is watched for
NEW_TOKENS = 8  # that `generate` may add


class Seen:
    depth = 0  # of calls of modules
    batches = 0
    tokenised_rows = 0
    tokenizer: Callable[[], Any] = staticmethod(lambda: None)  # a weak reference to the last one that was called


seen = Seen()


def install() -> None:
    after_import("torch.nn.modules.module", lambda module: wrap(module.Module, "__call__", _call_module))
    after_import("transformers.tokenization_utils_base", _patch_tokenizers)
    after_import("transformers.generation.utils", lambda module: wrap(module.GenerationMixin, "generate", _generate))


def _patch_tokenizers(module: Any) -> None:
    wrap(module.PreTrainedTokenizerBase, "__call__", _tokenise)
    wrap(module.PreTrainedTokenizerBase, "pad", _pad)


def _call_module(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if seen.depth == 0:
        done.forwards += 1
        learns = sys.modules["torch"].is_grad_enabled()
        is_the_trainers = done.driven and stages.current() == "training" and done.watched_by_trainer
        if not is_the_trainers:
            record(module, {"input_ids": args[0], **kwargs} if args else kwargs, learns=learns)
    seen.depth += 1
    try:
        return original(module, *args, **kwargs)
    finally:
        seen.depth -= 1


def language_model(module: Any) -> Any:
    """Find the transformers model inside any wrappers, if there is one."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is None:
        return None
    return next((each for each in module.modules() if isinstance(each, library.PreTrainedModel)), None)


def embedding_rows(model: Any) -> int | None:
    try:
        return int(model.get_input_embeddings().num_embeddings)
    except (AttributeError, NotImplementedError):
        return None


def record(module: Any, inputs: Mapping[str, Any], learns: bool) -> None:
    """Record a batch, before the model gets it: after an error on a GPU, no tensor can be read."""
    ids = inputs.get("input_ids")
    if not _is_table_of_ids(ids) or seen.batches >= MOST_BATCHES or done.steps >= JUDGED_STEPS:
        return
    seen.batches += 1
    with guarded("describing a batch"):
        facts = _against_model(language_model(module), inputs)
        if learns:
            facts.update(_labels(inputs))
            observing.record_trained(module)
        events.record("batch", learns=learns, step=done.steps + 1, **facts)


def _is_table_of_ids(value: Any) -> bool:
    torch = sys.modules["torch"]
    return isinstance(value, torch.Tensor) and value.dim() == 2 and not value.is_floating_point() and value.numel() > 0


def _against_model(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    ids = inputs["input_ids"]
    facts = {"rows": ids.shape[0], "length": ids.shape[1], "highest_id": int(ids.max())}
    positions = inputs.get("position_ids")
    has_restarts = positions is not None and _is_table_of_ids(positions) and int((positions == 0).sum()) > len(ids)
    facts["flat"] = has_restarts or (positions is not None and inputs.get("attention_mask") is None and len(ids) == 1)
    if model is not None:
        facts["embedding_rows"] = embedding_rows(model)
        facts["positions"] = getattr(model.config, "max_position_embeddings", None)
    return facts


def _labels(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Say how many labels the loss sees, and what becomes of the end-of-text token."""
    ids, labels = inputs["input_ids"], inputs.get("labels")
    if not _is_table_of_ids(labels):
        return {}
    assert labels is not None
    kept = labels != IGNORED
    facts: dict[str, Any] = {"labels": int(kept.sum())}
    tokenizer = seen.tokenizer()
    predicts_its_input = labels.shape == ids.shape and bool((labels == ids)[kept].all())
    if tokenizer is None or not predicts_its_input:
        return facts

    mask = inputs.get("attention_mask")
    attended = mask.bool() if _is_table_of_ids(mask) and mask is not None and mask.shape == ids.shape else None
    if attended is not None and tokenizer.eos_token_id is not None:
        ends = attended & (ids == tokenizer.eos_token_id)
        after_a_label = ends[:, 1:] & kept[:, :-1]
        facts["ends"] = int(after_a_label.any(dim=1).sum())
        facts["ends_learnt"] = int((ends & kept).sum())
        facts["pads_with_end"] = tokenizer.pad_token_id == tokenizer.eos_token_id
    if seen.batches == 1:
        shown = slice(None) if attended is None else attended[0]
        facts["row"] = _decoded(tokenizer, ids[0][shown].tolist(), kept[0][shown].tolist())
    return facts


def _decoded(tokenizer: Any, ids: list[int], kept: list[bool]) -> list[tuple[bool, str]]:
    """Decode a row in runs, each with whether the loss sees it."""
    runs = itertools.groupby(range(len(ids)), key=kept.__getitem__)
    return [(is_kept, tokenizer.decode([ids[at] for at in places])) for is_kept, places in runs]


def _pad(original: Callable[..., Any], tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    seen.tokenizer = weakref.ref(tokenizer)
    return original(tokenizer, *args, **kwargs)


def _tokenise(original: Callable[..., Any], tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    seen.tokenizer = weakref.ref(tokenizer)
    result = original(tokenizer, *args, **kwargs)
    encodings = getattr(result, "encodings", None)
    if encodings and seen.tokenised_rows < COUNTED_ROWS and not kwargs.get("return_overflowing_tokens"):
        rows = encodings[: COUNTED_ROWS - seen.tokenised_rows]
        seen.tokenised_rows += len(rows)
        kept = [sum(row.attention_mask) for row in rows]
        lost = [sum(sum(part.attention_mask) for part in row.overflowing) for row in rows]
        by_trl = any("/trl/" in frame.f_code.co_filename for frame in frames.outward(sys._getframe()))
        events.record("tokenised", kept=kept, lost=lost, by_trl=by_trl)
    return result


def _generate(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Generate only a few tokens: a miniature never ends its text by itself."""
    events.record("generated")
    if not PLAN.cut_rows:
        return original(model, *args, **kwargs)
    config = kwargs.get("generation_config") or model.generation_config
    asked = kwargs.get("max_new_tokens") or config.max_new_tokens
    if asked is None or asked > NEW_TOKENS:
        events.changed("rows", f"{NEW_TOKENS} tokens generated for each prompt")
        kwargs["max_new_tokens"] = NEW_TOKENS
    return original(model, *args, **kwargs)
