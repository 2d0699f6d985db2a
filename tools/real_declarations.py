"""Imports the libraries of one job environment, and prints as JSON what they really declare.

    ENV/bin/python tools/real_declarations.py > real.json

tools/compare_declarations.py compares that with what preflight reads from their source.
"""

import contextlib
import importlib
import importlib.util
import inspect
import json
import sys

PARSED = ("transformers.TrainingArguments", "trl.SFTConfig", "trl.DPOConfig", "trl.ModelConfig")
SWIFT_CLASSES = ("SftArguments", "PretrainArguments", "RLHFArguments")


def constructor(module, name):
    """The keywords that a class takes, and whether it takes others; None for what can't be built here."""
    try:
        cls = getattr(module, name)
        if not inspect.isclass(cls) or "dummy" in cls.__module__ or getattr(cls, "is_dummy", False):
            return None
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    except (ImportError, RuntimeError, AttributeError, ValueError):
        return None
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    return {"names": names, "open": any(each.kind == each.VAR_KEYWORD for each in parameters)}


def flags_of(classes):
    """Each flag of HfArgumentParser, with its choices."""
    parser = importlib.import_module("transformers").HfArgumentParser(classes)
    return {each.dest: each.choices and list(map(str, each.choices)) for each in parser._actions if each.dest != "help"}


def describe():
    real = {"classes": {}, "exports": {}, "parsers": {}}
    for library in ("transformers", "trl", "peft"):
        module = importlib.import_module(library)
        real["exports"][library] = [name for name in dir(module) if not name.startswith("_")]
        places = getattr(module, "_class_to_module", {})
        for name in real["exports"][library]:
            is_model = library == "transformers" and places.get(name, "models").startswith("models")
            if name[0].isupper() and not is_model and (found := constructor(module, name)):
                real["classes"][f"{library}.{name}"] = found
    for dotted in PARSED:
        library, name = dotted.split(".")
        real["parsers"][dotted] = flags_of([getattr(sys.modules[library], name)])
    if importlib.util.find_spec("llamafactory"):
        classes = importlib.import_module("llamafactory.hparams.parser")._TRAIN_ARGS
        real["parsers"]["llamafactory.hparams.parser._TRAIN_ARGS"] = flags_of(classes)
        real["templates"] = list(importlib.import_module("llamafactory.data").TEMPLATES)
    if importlib.util.find_spec("swift"):
        arguments = importlib.import_module("swift.arguments")
        for name in SWIFT_CLASSES:
            with importlib.import_module("swift.utils.utils")._patch_get_type_hints():
                real["parsers"][f"swift.arguments.{name}"] = flags_of([getattr(arguments, name)])
    if importlib.util.find_spec("deepspeed"):
        importlib.import_module("deepspeed")
        base = sys.modules["deepspeed.runtime.config_utils"].DeepSpeedConfigModel
        for model in base.__subclasses__():
            names = {*model.model_fields, *(each.alias for each in model.model_fields.values() if each.alias)}
            real["classes"][f"{model.__module__}.{model.__name__}"] = {"names": sorted(names), "open": False}
    return real


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        described = describe()
    json.dump(described, sys.stdout)
