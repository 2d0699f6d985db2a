"""packages: what the job needs of its Python, and what the packages declare of each other."""

from collections.abc import Iterator

from preflight.core.findings import Finding, flagged, passed, unknown, warned
from preflight.core.plugins import check
from preflight.core.text import count, listing, quote
from preflight.facts.command import Command
from preflight.facts.job import Job
from preflight.facts.packages import Requirements, Unmet
from preflight.facts.python import PythonEnv
from preflight.facts.recipe import Recipe
from preflight.facts.request import Options
from preflight.facts.script import Script
from preflight.facts.training import Training

from .._install import pip_install
from .._issues import reporter
from ._needed import DISTRIBUTIONS, needed_by_settings


@check("packages")
def imports_resolve(script: Script, python: PythonEnv) -> Iterator[Finding]:
    """The job's Python has what the script imports and the flags need, in versions that fit together."""
    if not script.missing:
        yield passed(f"the imported packages of {count(len(script.files), 'file')} are there", notes=script.unread)
        return
    missing = [each for each in script.missing if each.certain or each.module in DISTRIBUTIONS]
    if not missing:
        doubtful = listing((each.module for each in script.missing), 3)
        yield unknown(f"{doubtful} can't be found; the job may not import it, or may find it elsewhere")
        return
    if python.may_change:
        yield unknown(f"{missing[0].module} is not installed yet; the wrapper may install it")
        return

    modules = [each.module for each in missing]
    known = [DISTRIBUTIONS[module] for module in modules if module in DISTRIBUTIONS]
    others = [module for module in modules if module not in DISTRIBUTIONS]
    fix = _launch_from_the_active_environment(python)
    if known:
        fix.append(_install(python, *known))
    if others:
        fix.append(f"Install the package that provides {listing(others)}. For a module of your own, name its folder:")
        fix.append("  export PYTHONPATH=$PWD:$PYTHONPATH")
    places = listing(f"{each.where} imports {each.module}" for each in missing)
    yield flagged(
        f"the job's Python lacks {listing(modules, 4)}",
        certain=any(each.certain for each in missing),
        cause=f"{places}, so each rank would stop with ModuleNotFoundError. The job runs under {python.executable}.",
        fix="\n".join(fix),
        fault="environment",
        data={"missing": modules, "python": str(python.executable)},
    )


@check("packages")
def flags_have_packages(
    job: Job, training: Training, python: PythonEnv, requirements: Requirements, script: Script | None
) -> Iterator[Finding]:
    """Report a package that one of the job's settings needs, and that no import has shown to be missing."""
    has_a_program = job.program.script or job.framework
    if python.may_change or not has_a_program:
        return
    accounted_for = requirements.present | _missing_imports(script)
    for needed in needed_by_settings(job, training, python, script):
        if accounted_for.intersection(needed.providers):
            continue
        usual = needed.providers[0]
        yield flagged(
            f"{needed.reason} needs {usual}, which is missing",
            certain=needed.certain,
            cause=f"Each rank would stop with an ImportError. The job runs under {python.executable}.",
            fix="\n".join([*_launch_from_the_active_environment(python), _install(python, usual)]),
            fault="environment",
            data={"missing": [usual], "python": str(python.executable)},
        )


@check("packages")
def versions_fit(
    requirements: Requirements,
    python: PythonEnv,
    job: Job | None,
    training: Training | None,
    script: Script | None,
    recipe: Recipe | None = None,
) -> Iterator[Finding]:
    """Report what the packages that the job uses require of each other and don't get."""
    if python.may_change:
        return
    unmet = _unmet_that_matter(requirements, job, training, script, recipe)
    if not unmet:
        if "torch" in python.packages:
            yield passed("the job's training packages declare no conflict")
        return

    first = max(unmet, key=lambda each: each.enforced)
    if first.enforced:
        effect = f"{first.owner} checks this itself, and would stop with an ImportError."
    else:
        effect = "That may end in an ImportError, or in a missing function later on."
    code_was_seen = script is not None or (job is not None and bool(job.framework))
    uses_transformers = training is not None and (training.certain("uses_trainer") or training.certain("weights_dtype"))
    descriptions = "; ".join(_describe(each) for each in unmet)
    wanted = dict.fromkeys(each.name + each.wanted for each in unmet)
    yield flagged(
        _describe(first),
        certain=first.enforced and first.installed is not None and uses_transformers and code_was_seen,
        cause=f"{descriptions}. {effect}",
        fix=_install(python, *wanted),
        fault="environment",
        data={"unmet": [each._asdict() for each in unmet]},
    )


def _unmet_that_matter(
    requirements: Requirements, job: Job | None, training: Training | None, script: Script | None, recipe: Recipe | None
) -> list[Unmet]:
    uses_trainer = training is not None and training.uses_trainer
    used = set(script.imports) if script else set()
    if uses_trainer or job is None:
        used |= {"transformers", "accelerate"}
    if training and training.deepspeed:
        used.add("deepspeed")
    if training and "vLLM" in training.unmodelled:
        used.add("vllm")
    if recipe and recipe.tests_versions:
        used.add("llamafactory")
    else:
        used.discard("llamafactory")  # a script may import only a part that checks nothing
    if "transformers" in used:
        used.add("torchvision")  # transformers imports it wherever it is installed

    reported = _missing_imports(script)
    matter = []
    for unmet in requirements.unmet:
        if unmet.owner not in used or unmet.name in reported:
            continue
        only_the_trainer_minds = unmet.installed is None or (unmet.enforced and not uses_trainer)
        if unmet.name == "accelerate" and only_the_trainer_minds:
            continue  # flags_have_packages tells a Trainer that has none
        matter.append(unmet)
    return matter


@check("packages")
def one_nccl_wheel(python: PythonEnv, job: Job | None) -> Iterator[Finding]:
    """Report NCCL wheels that share a folder."""
    if job is not None and (job.on_cpu or not job.distributed):
        return
    wheels = {name: python.packages[name] for name in sorted(python.packages) if name.startswith("nvidia-nccl-cu")}
    sites = {wheel.metadata.parent for wheel in wheels.values() if wheel.metadata}
    if len(wheels) <= max(len(sites), 1):
        return
    torch = "torch"
    if "torch" in python.packages:
        torch += "==" + python.packages["torch"].version.partition("+")[0]
    yield warned(
        f"{listing(wheels)} overwrite each other",
        cause="Both install nvidia/nccl/lib/libnccl.so.2 and the last one wins, so torch may load an NCCL built "
        "for another CUDA.",
        fix="Remove both, then let torch ask for its own:\n"
        f"  {python.pip('uninstall')} {' '.join(wheels)}\n"
        f"  {pip_install(python, torch)}",
        fault="environment",
        data={"wheels": {name: wheel.version for name, wheel in wheels.items()}},
    )


@check("packages")
def launcher_is_the_active_one(
    command: Command, job: Job, python: PythonEnv, options: Options, script: Script | None
) -> Iterator[Finding]:
    """Report a launcher that PATH finds outside the activated environment."""
    if not python.active_prefix or not command.inner:
        return
    named_by_variable = job.launcher.python_variable in job.env
    chosen_on_purpose = options.python or command.runner or "/" in command.inner[0] or named_by_variable
    only_conda_base = job.env.get("CONDA_DEFAULT_ENV") == "base" and "VIRTUAL_ENV" not in job.env  # as in every login
    already_reported = script is not None and script.missing
    if chosen_on_purpose or only_conda_base or already_reported:
        return
    yield warned(
        f"{command.inner[0]} is not from the active environment",
        cause=f"PATH finds it in {python.prefix}, so the ranks won't see the packages of {python.active_prefix}.",
        fix="Install it in the active environment, or put that first on PATH:\n"
        f"  export PATH={quote(python.active_prefix / 'bin')}:$PATH",
        fault="environment",
        data={"launcher": str(python.prefix), "active": str(python.active_prefix)},
    )


known_issues = reporter("packages")


def _missing_imports(script: Script | None) -> set[str]:
    """Return the distributions that `imports_resolve` reports."""
    if script is None:
        return set()
    return {DISTRIBUTIONS[each.module] for each in script.missing if each.module in DISTRIBUTIONS}


def _describe(unmet: Unmet) -> str:
    needs = f"{unmet.owner} needs {unmet.name}{unmet.wanted}"
    if unmet.installed:
        return f"{needs}, not {unmet.installed}"
    return f"{needs}, which is missing"


def _launch_from_the_active_environment(python: PythonEnv) -> list[str]:
    """Return the lines of that advice, or none if the job runs in the active environment."""
    if not python.active_prefix:
        return []
    return [
        "That is not the active environment. To launch from the active one:",
        f"  {quote(python.active_prefix / 'bin/python')} -m torch.distributed.run ...",
    ]


def _install(python: PythonEnv, *requirements: str) -> str:
    return f"Install into the job's Python:\n  {pip_install(python, *requirements)}"
