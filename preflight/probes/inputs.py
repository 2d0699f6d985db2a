"""The job's data, tokenizer and checkpoint: what it asks for, and then what is on disk."""

import os

from preflight.core.plugins import NotApplicable, probe
from preflight.facts.inputs import Checkpoints, Data, DataPlan, Inputs, ModuleNames, Resume, Tokenizer, TokenizerUse
from preflight.facts.model import ModelFiles
from preflight.facts.python import PythonEnv
from preflight.facts.recipe import Recipe
from preflight.facts.request import Environ
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.knowledge import versions
from preflight.model.locate import locate
from preflight.model.settings import HubSettings


@probe(portable=True)
def inputs(script: Script | None, recipe: Recipe | None) -> Inputs:
    reader = recipe or script
    if reader is None:
        raise NotApplicable("neither a script nor a framework's settings were read")
    return reader.inputs


@probe(portable=True)
def data_plan(inputs: Inputs) -> DataPlan:
    if not inputs.data.sources and not inputs.data.problems:
        raise NotApplicable("the job is not seen to load local data")
    return inputs.data


@probe
def data(plan: DataPlan, environ: Environ, python: PythonEnv | None) -> Data:
    from preflight.data.files import read_data

    one_type = not versions.DATASETS_TAKES_MIXED_TYPES.holds_for(python)
    finite = versions.PYARROW_REFUSES_NAN.surely_holds_for(python)
    return read_data(plan.sources, environ, one_type=one_type, finite=finite)


@probe(portable=True)
def tokenizer_use(inputs: Inputs) -> TokenizerUse:
    if inputs.tokenizer is None:
        raise NotApplicable("the job is not seen to use a tokenizer as it is stored")
    return inputs.tokenizer


@probe
def tokenizer(use: TokenizerUse, files: ModelFiles | None, environ: Environ, hub: HubSettings | None) -> Tokenizer:
    """Read the tokenizer from a folder, or from the cache."""
    from preflight.model.tokenizer import read_tokenizer

    folder = environ.path(use.name)
    is_the_models = files is not None and files.name == use.name
    if hub and not is_the_models and not os.path.isdir(folder):
        files = locate(use.name, hub)
    if files and files.name == use.name and files.model and files.model.folder and not files.download:
        folder = files.model.folder
    found = read_tokenizer(folder, use.added, use.fallback_pad_token) if os.path.isdir(folder) else None
    if found is None:
        raise NotApplicable(f"the tokenizer of {use.name} is not here in a form that we read")
    return found


@probe
def module_names(inputs: Inputs, training: Training, files: ModelFiles | None) -> ModuleNames:
    """Name the model's modules, for a job that names some for LoRA."""
    names_targets = training.tuning != "full" and training.lora_targets not in ((), ("all-linear",))
    if not inputs.uses_peft or not names_targets or files is None or files.adapter:
        raise NotApplicable("the job names no LoRA targets")
    if files.model is None or files.model.folder is None:
        return ModuleNames(frozenset(), frozenset())
    from preflight.model.modules import read_module_names

    return read_module_names(files.model.folder)


@probe(portable=True)
def resume(inputs: Inputs) -> Resume:
    if inputs.resume is None:
        raise NotApplicable("the job is not seen to resume")
    return inputs.resume


@probe
def checkpoints(resume: Resume, training: Training, environ: Environ) -> Checkpoints:
    if resume.optional and not os.path.isdir(environ.path(resume.path)):
        return Checkpoints(None)
    from preflight.model.checkpoint import read_checkpoints

    return read_checkpoints(resume, training.output_dir, environ)
