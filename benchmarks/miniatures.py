"""Builds a miniature of every causal-LM architecture in the installed transformers, and counts those that take a step.

Run it with a job's Python: `python benchmarks/miniatures.py [--task TASK] [MODEL_TYPE...]`. Each architecture's default
config is saved without weights and loaded as a script would load it, under the smoke run's hook.
"""

import argparse
import gc
import importlib.util
import inspect
import json
import logging
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

HOOK = Path(__file__).resolve().parent.parent / "preflight/smoke/hook"
TASKS = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "vision": "AutoModelForImageTextToText",
}
MOST_PARAMETERS = 120_000_000  # with AdamW's states, about 2 GiB


def install_hook() -> None:
    """Install the miniature and the stand-ins, with a limit that narrows every model."""
    os.environ.update(_PREFLIGHT_SMOKE=json.dumps({"real_model_limit": 0}), HF_HUB_OFFLINE="1")
    spec = importlib.util.spec_from_file_location("hook", HOOK / "__init__.py")
    sys.modules["hook"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["hook"])
    for part in ("stand_ins", "miniature"):
        importlib.import_module(f"hook.{part}").install()


def loss_of(model):
    import torch

    tokens = torch.arange(3, 19, device=model.device).reshape(2, 8)
    options = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    return model(input_ids=tokens, labels=tokens, **options).loss


def complete(config) -> None:
    """Fill in the token ids that a published config has and a default one may lack."""
    for name in ("pad_token_id", "decoder_start_token_id"):
        if getattr(config, "is_encoder_decoder", False) and getattr(config, name, None) is None:
            setattr(config, name, 0)


def on_meta(auto_class, config):
    """Build a model without memory, and without the hook narrowing it."""
    import torch
    from hook.miniature import loading

    with loading._doing("measuring"), torch.device("meta"):
        return auto_class.from_config(config)


def take_step(auto_class, folder: str) -> None:
    import torch
    import transformers

    size = on_meta(auto_class, transformers.AutoConfig.from_pretrained(folder)).num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"the miniature has {size:,} parameters")
    model = auto_class.from_pretrained(folder).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loss = loss_of(model)
    loss.backward()
    optimizer.step()
    if not torch.isfinite(loss):
        raise ValueError(f"the loss is {loss.item()}")


def fails_alike(real, error: Exception) -> bool:
    """Whether the real model, on the meta device, raises the same error."""
    try:
        loss_of(real.train())
    except Exception as other:
        return repr(other) == repr(error)
    return False


def outcome(auto_class, model_type: str) -> tuple[str, str]:
    """Whether an architecture "steps" or "fails", or has a default config that is "unusable" at its real size too."""
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        try:
            config = transformers.AutoConfig.for_model(model_type)
            complete(config)
            config.save_pretrained(folder)
            real = on_meta(auto_class, config)
        except Exception as error:
            return "unusable", repr(error)
        try:
            take_step(auto_class, folder)
        except Exception as error:
            return ("unusable" if fails_alike(real, error) else "fails"), repr(error)
    return "steps", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=TASKS, default="causal")
    parser.add_argument("model_types", nargs="*")
    arguments = parser.parse_args()
    install_hook()
    import transformers

    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    auto_class = getattr(transformers, TASKS[arguments.task])
    counts = {"steps": 0, "fails": 0, "unusable": 0}
    for model_type in arguments.model_types or auto_class._model_mapping._model_mapping:
        started = time.monotonic()
        result, error = outcome(auto_class, model_type)
        counts[result] += 1
        print(f"{model_type:28} {result:8} {time.monotonic() - started:4.1f} s  {error[:200]}", flush=True)
        gc.collect()
    print(f"transformers {transformers.__version__}: {counts['steps']} of {sum(counts.values())} take a step;", end=" ")
    print(f"{counts['fails']} fail; {counts['unusable']} have a default config that fails at its real size too")


if __name__ == "__main__":
    main()
