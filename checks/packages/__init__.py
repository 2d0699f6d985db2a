"""packages: what the job needs of its Python, and what the packages declare of each other."""

from collections.abc import Iterator
from typing import NamedTuple

from preflight.core.findings import Finding, flagged, passed, unknown, warned
from preflight.core.plugins import check
from preflight.core.text import count, dotted, listing, quote
from preflight.facts.command import Command
from preflight.facts.job import Job
from preflight.facts.packages import Requirements, Unmet
from preflight.facts.python import PythonEnv
from preflight.facts.request import Options
from preflight.facts.script import Script
from preflight.facts.training import Training

# The distributions that we are sure of. Any other name may be the user's own module, and a stranger's on PyPI.
DISTRIBUTIONS = {"yaml": "PyYAML", "PIL": "pillow", "sklearn": "scikit-learn", "cv2": "opencv-python"}
DISTRIBUTIONS |= {"dotenv": "python-dotenv", "hydra": "hydra-core", "flash_attn": "flash-attn"}
SAME_NAME = (
    "accelerate bitsandbytes click datasets deepspeed diffusers einops evaluate fire huggingface_hub liger_kernel "
    "lightning matplotlib mlflow nltk numpy omegaconf pandas peft safetensors scipy sentencepiece tensorboard tiktoken "
    "timm tokenizers torch torchaudio torchvision tqdm transformers trl typer tyro unsloth vllm wandb xformers"
)
DISTRIBUTIONS |= {name: name.replace("_", "-") for name in SAME_NAME.split()}
# With `kernels`, transformers takes one from the Hub; on Ascend it uses that of torch-npu.
FLASH = ("flash-attn", "flash-attn-3", "flash-attn-4", "kernels", "torch-npu")
# The least flash-attn, from each transformers on [modeling_utils.py of 4.46 and 5.27].
FLASH_MINIMUM = (((5, 27), (2, 3, 3)), ((4, 46), (2, 1, 0)))
NEEDS_ACCELERATE = (4, 29)  # the Trainer, from this transformers on
TRACKERS = {"wandb": ("wandb",), "tensorboard": ("tensorboard", "tensorboardx", "tb-nightly")}


class Need(NamedTuple):
    reason: str
    providers: tuple[str, ...]
    certain: bool


@check("packages")
def imports_resolve(script: Script, python: PythonEnv) -> Iterator[Finding]:
    """The job's Python has what the script imports and the flags need, in versions that fit together."""
    missing = [each for each in script.missing if each.certain or each.module in DISTRIBUTIONS]
    if not missing and script.missing:
        modules = listing((each.module for each in script.missing), 3)
        yield unknown(f"{modules} can't be found; the job may not import it, or may find it elsewhere")
    elif not missing:
        yield passed(f"the imported packages of {count(len(script.files), 'file')} are there", notes=script.unread)
    elif python.may_change:
        yield unknown(f"{missing[0].module} is not installed yet; the wrapper may install it")
    else:
        known = [DISTRIBUTIONS[each.module] for each in missing if each.module in DISTRIBUTIONS]
        others = [each.module for each in missing if each.module not in DISTRIBUTIONS]
        own = f"Install the package that provides {listing(others)}. For a module of your own, name its folder:\n"
        own += "  export PYTHONPATH=$PWD:$PYTHONPATH"
        fixes = (_other_environment(python), _install(python, *known) if known else "", own if others else "")
        yield flagged(
            f"the job's Python lacks {listing((each.module for each in missing), 4)}",
            certain=any(each.certain for each in missing),
            cause=f"{listing(f'{each.where} imports {each.module}' for each in missing)}, so each rank would stop "
            f"with ModuleNotFoundError. The job runs under {python.executable}.",
            fix="\n".join(filter(None, fixes)),
            fault="environment",
            data={"missing": [each.module for each in missing], "python": str(python.executable)},
        )


@check("packages")
def flags_have_packages(
    job: Job, training: Training, python: PythonEnv, requirements: Requirements, script: Script | None
) -> Iterator[Finding]:
    if python.may_change or not (job.program.script or job.framework):
        return
    reported = {DISTRIBUTIONS.get(each.module) for each in script.missing} if script else set()
    for need in _needs(job, training, python, script):
        if not set(need.providers) & (requirements.present | reported):
            yield flagged(
                f"{need.reason} needs {need.providers[0]}, which is missing",
                certain=need.certain,
                cause=f"Each rank would stop with an ImportError. The job runs under {python.executable}.",
                fix="\n".join(filter(None, (_other_environment(python), _install(python, need.providers[0])))),
                fault="environment",
                data={"missing": [need.providers[0]], "python": str(python.executable)},
            )
    flash, transformers = python.version("flash-attn"), python.version("transformers") or ()
    least = next((least for since, least in FLASH_MINIMUM if transformers >= since), ())
    if training.attention == "flash" and flash and flash < least and not set(FLASH[1:]) & requirements.present:
        yield flagged(
            f"flash-attn is {dotted(flash)}; transformers needs {dotted(least)}",
            certain=training.certain("attention"),
            cause="Each rank would stop with an ImportError when it loads the model.",
            fix=_install(python, f"flash-attn>={dotted(least)}"),
            fault="environment",
        )


def _needs(job: Job, training: Training, python: PythonEnv, script: Script | None) -> Iterator[Need]:
    """Frameworks that are not built on the Trainer bring their own adapters, quantisation and kernels."""
    if training.deepspeed:
        yield Need("DeepSpeed's config", ("deepspeed",), training.seen("deepspeed"))
    if job.framework and not training.uses_trainer:
        return
    if training.attention == "flash" and not job.framework:
        yield Need("flash attention", FLASH, training.seen("attention"))
    if training.tuning == "qlora" and training.seen("tuning"):
        yield Need("QLoRA", ("bitsandbytes",), not job.framework)
    if not training.uses_trainer:
        return
    if (
        training.tuning != "full"
        and training.seen("tuning")
        and (job.framework or (script and "trl" in script.imports))
    ):
        yield Need("LoRA", ("peft",), True)
    if (python.version("transformers") or ()) >= NEEDS_ACCELERATE:
        yield Need("the Trainer", ("accelerate",), training.certain("uses_trainer"))
    optimizer = training.optimizer or ""
    from_torchao = "torch" in optimizer or optimizer.startswith("ao_")
    if any(word in optimizer for word in ("8bit", "paged", "bnb")) and not from_torchao:
        yield Need(optimizer, ("bitsandbytes",), training.seen("optimizer"))
    if (liger := training.argument("use_liger_kernel")) and liger.value is True:
        yield Need("use_liger_kernel", ("liger-kernel", "liger-kernel-nightly"), liger.certain)
    for name in TRACKERS.keys() & set(training.report_to or ()):
        if name != "wandb" or not job.env.get("WANDB_DISABLED"):
            yield Need(f"report_to {name}", TRACKERS[name], training.certain("report_to"))


@check("packages")
def versions_fit(
    requirements: Requirements, python: PythonEnv, job: Job | None, training: Training | None, script: Script | None
) -> Iterator[Finding]:
    if python.may_change:
        return
    trainer = bool(training and training.uses_trainer)
    used = {*(script.imports if script else ()), *(("transformers", "accelerate") if trainer or not job else ())}
    used |= {"deepspeed"} if training and training.deepspeed else set()
    used |= {"torchvision"} if "transformers" in used else set()  # which imports it wherever it is installed
    lacking = {DISTRIBUTIONS.get(each.module) for each in script.missing} if script else set()
    unmet = [each for each in requirements.unmet if each.owner in used and each.name not in lacking]
    unmet = [each for each in unmet if each.name != "accelerate" or (each.installed and (trainer or not each.enforced))]
    if unmet:
        first = max(unmet, key=lambda each: each.enforced)
        loads = bool(training and (training.certain("uses_trainer") or training.certain("weights_dtype")))
        effect = "transformers checks this itself, and would stop with an ImportError."
        yield flagged(
            _describe(first),
            certain=first.enforced
            and first.installed is not None
            and loads
            and bool(script or (job and job.framework)),
            cause=f"{'; '.join(map(_describe, unmet))}. "
            + (effect if first.enforced else "That may end in an ImportError, or in a missing function later on."),
            fix=_install(python, *dict.fromkeys(each.name + each.wanted for each in unmet)),
            fault="environment",
            data={"unmet": [each._asdict() for each in unmet]},
        )
    elif "torch" in python.packages:
        yield passed("the job's training packages declare no conflict")


@check("packages")
def one_nccl_wheel(python: PythonEnv, job: Job | None) -> Iterator[Finding]:
    wheels = sorted(name for name in python.packages if name.startswith("nvidia-nccl-cu"))
    sites = {metadata.parent for name in wheels if (metadata := python.packages[name].metadata)}
    if len(wheels) > max(len(sites), 1) and (job is None or (job.distributed and not job.on_cpu)):
        torch = python.packages["torch"].version.partition("+")[0] if "torch" in python.packages else None
        yield warned(
            f"{listing(wheels)} overwrite each other",
            cause="Both install nvidia/nccl/lib/libnccl.so.2 and the last one wins, so torch may load an NCCL built "
            "for another CUDA.",
            fix="Remove both, then let torch ask for its own:\n"
            f"  {python.pip('uninstall')} {' '.join(wheels)}\n"
            f"  {python.pip()} {quote(f'torch=={torch}' if torch else 'torch')}",
            fault="environment",
            data={"wheels": {name: python.packages[name].version for name in wheels}},
        )


@check("packages")
def launcher_is_the_active_one(
    command: Command, job: Job, python: PythonEnv, options: Options, script: Script | None
) -> Iterator[Finding]:
    chosen = (
        options.python or command.runner or not command.inner or "/" in command.inner[0] or "PYTHON_EXEC" in job.env
    )
    idle = job.env.get("CONDA_DEFAULT_ENV") == "base" and "VIRTUAL_ENV" not in job.env  # every login shell has it
    if python.active_prefix and not (chosen or idle) and not (script and script.missing):
        yield warned(
            f"{command.inner[0]} is not from the active environment",
            cause=f"PATH finds it in {python.prefix}, so the ranks won't see the packages of {python.active_prefix}.",
            fix="Install it in the active environment, or put that first on PATH:\n"
            f"  export PATH={quote(python.active_prefix / 'bin')}:$PATH",
            fault="environment",
            data={"launcher": str(python.prefix), "active": str(python.active_prefix)},
        )


def _describe(unmet: Unmet) -> str:
    return f"{unmet.owner} needs {unmet.name}{unmet.wanted}, " + (
        f"not {unmet.installed}" if unmet.installed else "which is missing"
    )


def _other_environment(python: PythonEnv) -> str:
    if not python.active_prefix:
        return ""
    launcher = f"{quote(python.active_prefix / 'bin/python')} -m torch.distributed.run ..."
    return f"That is not the active environment. To launch from the active one:\n  {launcher}"


def _install(python: PythonEnv, *names: str) -> str:
    builds = " --no-build-isolation" * any(name.startswith("flash-attn") for name in names)
    words = " ".join(map(quote, names)) + builds
    return f"Install into the job's Python:\n  {python.pip()} {words}"
