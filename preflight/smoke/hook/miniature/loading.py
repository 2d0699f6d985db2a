"""Narrows a large config as it is read, and answers `from_pretrained` with random weights of that shape.

The random weights go through a temporary folder and the real `from_pretrained`. So its keywords, device maps,
quantisation and ZeRO-3 work, or fail, as they would have.
"""

from __future__ import annotations

import contextlib
import copy
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from .. import events
from ..patching import guarded, wrap
from ..plan import PLAN
from ..stand_ins import kernels
from . import parameters, widths

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
HUB_KEYWORDS = ("cache_dir", "revision", "subfolder", "token")
FILE_KEYWORDS = ("revision", "subfolder", "variant", "use_safetensors", "gguf_file", "from_tf", "from_flax")
LOADING_KEYWORDS = ("attn_implementation", "quantization_config", "device_map")
MOST_PARAMETERS = 250_000_000  # of a miniature: 4 GB a rank, with gradients and AdamW's states

_inside: list[str] = []  # what we are in the middle of, outermost first
_real_names: dict[str, str] = {}  # by temporary folder


@contextlib.contextmanager
def _doing(what: str) -> Iterator[None]:
    _inside.append(what)
    try:
        yield
    finally:
        _inside.pop()


def patch_configs(module: Any) -> None:
    wrap(_config_class(module), "from_dict", _read_config)


def patch_models(module: Any) -> None:
    wrap(module.PreTrainedModel, "__init__", _begin_model)
    wrap(module.PreTrainedModel, "from_pretrained", _from_pretrained)
    wrap(module.PreTrainedModel, "_from_config", _from_config)


def _config_class(module: Any) -> Any:
    return getattr(module, "PreTrainedConfig", None) or module.PretrainedConfig


def _read_config(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Narrow a config before the script sees it, so that the layers that it adds fit the miniature."""
    is_part_of_another = "config" in _inside or "building" in _inside or "measuring" in _inside
    with _doing("config"):
        result = original(*args, **kwargs)
    if not is_part_of_another:
        _narrow_if_large(result[0] if isinstance(result, tuple) else result)
    return result


def _narrow_if_large(config: Any) -> None:
    with guarded("narrowing a config"):
        if widths.is_narrow(config):
            if not widths.was_edited(config):
                return
            widths.widen(config)
            widths.narrow(config)
        elif widths.estimate_parameters(config) > PLAN.real_model_limit:
            widths.narrow(config)
        if widths.is_narrow(config):
            events.changed("miniature", f"the model is {widths.WIDTH} wide, with random weights")


def _begin_model(original: Callable[..., Any], model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """Narrow the config of a model that the script constructs itself. Its layers are made after this call."""
    if hasattr(config, "to_diff_dict") and "measuring" not in _inside:
        if config._name_or_path in _real_names:
            config._name_or_path = _real_names[config._name_or_path]
        if not _inside:
            _narrow_if_large(config)
        kernels.replace_attention_in(config)
    original(model, config, *args, **kwargs)


def _from_config(original: Callable[..., Any], cls: Any, config: Any, **kwargs: Any) -> Any:
    if _inside:
        return original(cls, config, **kwargs)
    _narrow_if_large(config)
    asked = _describe_request(cls, config._name_or_path, config, kwargs, loads_weights=False)
    kernels.replace_loading_keywords(kwargs)
    kernels.replace_attention_in(config)
    with _doing("building"):
        model = original(cls, config, **kwargs)
    _record_model(model, asked, weights_here=True)
    return model


def _from_pretrained(original: Callable[..., Any], cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "measuring" in _inside:
        raise RuntimeError("a model that loads another can't be measured without reading weights")
    if args:
        name, args = args[0], args[1:]
    elif "pretrained_model_name_or_path" in kwargs:
        name = kwargs.pop("pretrained_model_name_or_path")
    else:
        return original(cls, **kwargs)
    outer, _inside[:] = _inside[:], []  # a model may load a part of itself by name
    try:
        return _load(original, cls, name, args, kwargs)
    finally:
        _inside[:] = outer


def _load(original: Callable[..., Any], cls: Any, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    hub = {key: kwargs[key] for key in HUB_KEYWORDS if kwargs.get(key)}
    config = _find_config(cls, name, kwargs, hub)
    if config is None or name is None:
        kernels.replace_loading_keywords(kwargs)
        return original(cls, name, *args, **kwargs)

    _narrow_if_large(config)
    asked = _describe_request(cls, name, config, kwargs, loads_weights=True)
    bits = kernels.replace_loading_keywords(kwargs)
    kernels.replace_attention_in(config)
    weights_here = any(_find_file(name, file, hub) for file in WEIGHT_FILES)
    is_stored_quantised = getattr(config, "quantization_config", None) is not None
    is_readable = weights_here and not (is_stored_quantised and PLAN.device == "cpu")
    if is_readable and widths.is_narrow(config) == _holds_a_miniature(name, hub):
        with _doing("building"):
            result = original(cls, name, *args, **kwargs)
    else:
        result = _load_random_weights(original, cls, name, config, args, kwargs, hub)
    model = result[0] if isinstance(result, tuple) else result
    _record_model(model, asked, weights_here, args)
    kernels.mark_quantised(model, bits or kernels.stored_bits(asked["quantization"]))
    return result


def _find_config(cls: Any, name: Any, kwargs: dict[str, Any], hub: dict[str, Any]) -> Any:
    """The config that `from_pretrained` will build from, or None if it can't be read, which the real call will tell."""
    config = kwargs.get("config")
    if hasattr(config, "to_diff_dict"):
        return config
    try:
        return cls.config_class.from_pretrained(config or _base_of(name, hub), **hub)
    except Exception:
        return None


def _base_of(name: Any, hub: dict[str, Any]) -> Any:
    """The model under an adapter, if the name is an adapter's; otherwise the name."""
    adapter = _find_file(name, "adapter_config.json", hub)
    if not adapter or _find_file(name, "config.json", hub):
        return name
    with open(adapter, encoding="utf-8") as file:
        return json.load(file)["base_model_name_or_path"]


def _find_file(name: Any, file: str, hub: dict[str, Any]) -> str | None:
    """A model's file, in its folder or the cache. Nothing is downloaded."""
    from transformers.utils import cached_file

    try:
        path: str | None = cached_file(name, file, local_files_only=True, **hub)
    except Exception:
        return None
    return path


def _holds_a_miniature(name: Any, hub: dict[str, Any]) -> bool:
    """Whether this run saved the model."""
    path = _find_file(name, "config.json", hub)
    if not path:
        return False
    with open(path, encoding="utf-8") as file:
        return widths.CHANGES in file.read()


def _load_random_weights(
    original: Callable[..., Any],
    cls: Any,
    name: Any,
    config: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    hub: dict[str, Any],
) -> Any:
    events.not_tried("the real weights")
    if not widths.is_narrow(config):
        events.changed("miniature", "the model has random weights")
    config = copy.deepcopy(config)
    if vars(config).pop("quantization_config", None) is not None:
        events.not_tried("quantisation")
    kwargs = {key: value for key, value in kwargs.items() if key not in FILE_KEYWORDS}
    if hasattr(kwargs.get("config"), "to_diff_dict"):
        kwargs["config"] = config
        settings = {}
    else:  # keywords such as `num_labels` are still to be applied to it
        kwargs.pop("config", None)
        settings = {key: value for key, value in kwargs.items() if hasattr(config, key) and "dtype" not in key}
    base = _base_of(name, hub)
    if base != name:
        kwargs["adapter_kwargs"] = {**(kwargs.get("adapter_kwargs") or {}), "_adapter_model_path": name}

    with tempfile.TemporaryDirectory(prefix="miniature-", dir=PLAN.scratch or None) as folder, _doing("building"):
        config.to_json_file(os.path.join(folder, "config.json"), use_diff=False)
        generation = _find_file(base, "generation_config.json", hub)
        if generation:
            os.symlink(os.path.abspath(generation), os.path.join(folder, "generation_config.json"))
        _write_weights(cls, config, settings, args, _model_keywords(cls, config, kwargs), folder)
        _real_names[folder] = os.fspath(base)
        return original(cls, folder, *args, **kwargs)


def _model_keywords(cls: Any, config: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords that a model's own constructor names."""
    named = cls.__init__.__code__.co_varnames[: cls.__init__.__code__.co_argcount]
    return {
        key: value for key, value in kwargs.items() if key in named and key != "config" and not hasattr(config, key)
    }


def _write_weights(
    cls: Any, config: Any, settings: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any], folder: str
) -> None:
    """Save a new model's weights. They are the same on every rank, and the script's random state is left alone."""
    import torch

    config = copy.deepcopy(config)
    for key, value in settings.items():
        if key not in LOADING_KEYWORDS:
            setattr(config, key, value)
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), _limited_size(torch):
            torch.default_generator.manual_seed(0)
            model = cls(_with_plain_attention(config), *args, **kwargs)
    except Exception as error:
        if _real_twin(cls, config, args) is None:
            raise
        raise RuntimeError(f"no miniature of {cls.__name__} could be built: {error!r}") from error
    weights = {key: value.detach().clone().contiguous() for key, value in model.state_dict().items()}
    save_file = __import__("safetensors.torch").torch.save_file
    save_file(weights, os.path.join(folder, "model.safetensors"), metadata={"format": "pt"})


@contextlib.contextmanager
def _limited_size(torch: Any) -> Iterator[None]:
    """Stop building a model that narrowing has left large, before its memory is touched."""
    total = 0

    def add(module: Any, name: str, parameter: Any) -> None:
        nonlocal total
        total += parameter.numel()
        if total > max(MOST_PARAMETERS, 2 * PLAN.real_model_limit):
            raise MemoryError(f"it would still have over {MOST_PARAMETERS:,} parameters")

    with torch.nn.modules.module.register_module_parameter_registration_hook(add):
        yield


def _with_plain_attention(config: Any) -> Any:
    for part in widths.parts(config):
        part._attn_implementation = "eager"
    return config


def _real_twin(cls: Any, config: Any, args: tuple[Any, ...]) -> Any:
    """The real model on the meta device, where it takes no memory, or None if it can't be built there."""
    import torch

    config = copy.deepcopy(config)
    widths.widen(config)
    try:
        with _doing("measuring"), torch.device("meta"):
            return cls(_with_plain_attention(config), *args)
    except Exception:
        return None


def _describe_request(cls: Any, name: Any, config: Any, kwargs: dict[str, Any], loads_weights: bool) -> dict[str, Any]:
    """The model as the script asked for it."""
    stored = vars(config).get("dtype") or vars(config).get("torch_dtype")
    dtype = kwargs.get("dtype") or kwargs.get("torch_dtype")
    follows_config = int(sys.modules["transformers"].__version__.split(".")[0]) >= 5
    if dtype == "auto" or (dtype is None and follows_config):
        dtype = stored
    quantization = kwargs.get("quantization_config") or getattr(config, "quantization_config", None)
    if hasattr(quantization, "to_dict"):
        quantization = quantization.to_dict()  # type: ignore[union-attr]
    for flag in ("load_in_4bit", "load_in_8bit"):
        if kwargs.get(flag):
            quantization = {"quant_method": "bitsandbytes", flag: True}
    return {
        "name": str(name),
        "architecture": cls.__name__,
        "pretrained": loads_weights,
        "dtype": str(dtype or "float32").replace("torch.", ""),
        "attention": kwargs.get("attn_implementation") or vars(config).get("_attn_implementation_internal"),
        "quantization": quantization,
        "device_map": kwargs.get("device_map"),
    }


def _record_model(model: Any, asked: dict[str, Any], weights_here: bool, args: tuple[Any, ...] = ()) -> None:
    """Record a "model" event, with the real config and number of parameters."""
    with guarded("measuring the model"):
        is_miniature = widths.is_narrow(model.config)
        real_config = copy.deepcopy(model.config)
        widths.widen(real_config)
        real = model
        if is_miniature:
            real = _real_twin(type(model), model.config, args)
        parameters.note_real_shapes(model, real)
        events.record(
            "model",
            **asked,
            miniature=is_miniature,
            weights_here=weights_here,
            parameters=parameters.count(model),
            estimated_parameters=widths.estimate_parameters(real_config),
            config=json.loads(real_config.to_json_string(use_diff=False)),
        )
