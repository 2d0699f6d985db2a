"""torchtune's components [0.3 to 0.6: config/_instantiate.py]: `_component_` is imported, and called with the rest."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from preflight.core.edits import AnyEdit, SpelledEdit
from preflight.core.text import closest, quote, shorten
from preflight.facts.command import Problem
from preflight.facts.declarations import Handover
from preflight.facts.training import Setting
from preflight.job.declarations import mistakes
from preflight.job.declarations.classes import read_class
from preflight.job.declarations.exports import lacks
from preflight.job.declarations.instantiated import surely_instantiated
from preflight.job.declarations.routes import Comparison, Surroundings, members_of
from preflight.job.declarations.source import Installed, Module, strings_in
from preflight.system.files import read_if_possible

COMPONENT = "_component_"


def compare(handover: Handover, around: Surroundings) -> Comparison | None:
    installed = around.installed
    recipe = Module("recipe", around.environ.path(handover.where))
    if installed.module("torchtune") is None or "instantiate(" not in recipe.code:
        return None
    sure = surely_instantiated(recipe.code)
    changed = "\n".join(line for line in recipe.code.splitlines() if re.search(r"\.pop\(|^ *del ", line))
    dropped = frozenset(re.findall(r"\w+", changed))  # the recipe may take these out before the call
    used = sure | strings_in(recipe.code) | set(re.findall(r"\bcfg\.(\w+)", recipe.code))

    problems, checked, unchecked = [], [], []
    for key, section in _components(handover.settings):
        component = section.pop(COMPONENT)
        path = component.value
        is_dotted_name = isinstance(path, str) and all(map(str.isidentifier, path.split(".")))
        if key not in used or not is_dotted_name:
            continue
        name = path.rpartition(".")[2]
        if missing := _first_missing(installed, path, around.until):
            problems.append(_no_component(installed, key, component, missing, certain=key in sure))
            continue
        if meant := _in_another_package(around, path):
            problems.append(_no_package(key, component, meant))
            continue
        definition = installed.definition(path)
        declared = read_class(installed, definition) if definition else None
        if declared is None:
            unchecked.append(name)
            continue
        checked.append(name)
        call = Handover(name, (path,), section, route="torchtune", ignored=dropped, certain=key in sure)
        problems += [_with_removals(problem, section) for problem in mistakes.unknown_names(call, declared, None)]
    return Comparison(problems, checked, unchecked)


def _components(settings: Mapping[str, Setting]) -> Iterator[tuple[str, dict[str, Setting]]]:
    """Yield each top-level key that holds a component, or a list of them, with the component's own keys."""
    for name, setting in settings.items():
        key, _, rest = name.partition(".")
        if rest == COMPONENT:
            below = {each.partition(".")[2]: value for each, value in settings.items() if each.startswith(f"{key}.")}
            yield key, {each: value for each, value in below.items() if "." not in each}
        elif not rest and isinstance(setting.value, list):
            for entry in setting.value:
                if isinstance(entry, dict) and COMPONENT in entry:
                    yield key, members_of(setting._replace(value=entry))


def _first_missing(installed: Installed, path: str, until: float) -> tuple[Module, str] | None:
    """Find the module along a dotted path that surely lacks the next part, and that part."""
    top, *parts = path.split(".")
    module = installed.module(top)
    for part in parts:
        if module is None:
            return None
        child = installed.module(f"{module.name}.{part}")
        if child is None and (_is_bare_folder_without(module, part) or lacks(installed, module, part, until)):
            return module, part
        module = child
    return None


def _is_bare_folder_without(module: Module, name: str) -> bool:
    """Say whether a package has no code of its own, as torchtune.models, and no file or folder of this name."""
    if not module.is_package or module.code.strip() or not os.access(module.path, os.R_OK):
        return False
    entries = {entry.name.partition(".")[0] for entry in module.path.parent.glob("*")}
    return bool(entries) and name not in entries


def _in_another_package(around: Surroundings, path: str) -> str | None:
    """Return the path that was meant, where its package is not found and is nearly torch or torchtune."""
    top, _, rest = path.partition(".")
    meant = closest(top, ("torch", "torchtune"), 0.8)
    is_users_own = any(os.path.exists(around.environ.path(name)) for name in (top, f"{top}.py"))
    is_found = is_users_own or around.installed.module(top)
    if meant and not is_found and around.installed.definition(f"{meant}.{rest}"):
        return f"{meant}.{rest}"
    return None


def _no_package(key: str, component: Setting, meant: str) -> Problem:
    edits = [SpelledEdit(key, meant, component.spelling)] if component.spelling else []
    return Problem(
        summary=f"no package {component.value.partition('.')[0]} was found",
        cause=f"The recipe would stop with an InstantiationError as it builds {key}.",
        fix=["Use the nearest:", *edits],
        certain=False,  # a hook of Python's may yet supply it
    )


def _no_component(
    installed: Installed, key: str, component: Setting, missing: tuple[Module, str], *, certain: bool
) -> Problem:
    module, part = missing
    meant = _moved(installed, component.value) or _respelt(component.value, module, part)
    fix: list[str | AnyEdit] = [f"List what it has:\n  python -m pydoc {module.name}"]
    if meant and component.spelling:
        fix = ["Use the nearest that it has:", SpelledEdit(key, meant, component.spelling)]
    return Problem(
        summary=f"the installed {module.name} has no {shorten(part, mistakes.LONGEST_NAME)}",
        cause=f"The recipe would stop with an InstantiationError as it builds {key}.",
        fix=fix,
        certain=certain,
    )


def _respelt(path: str, module: Module, part: str) -> str | None:
    names = module.names
    if module.is_package:
        names |= {entry.stem for entry in module.path.parent.glob("[a-z]*")}
    meant = closest(part, names)
    if meant is None:
        return None
    return f"{module.name}.{meant}{path.removeprefix(f'{module.name}.{part}')}"


def _moved(installed: Installed, path: str) -> str | None:
    """Find the public module of torchtune that has a component of this very name."""
    package, name = installed.module("torchtune"), path.rpartition(".")[2]
    if package is None or not path.startswith("torchtune."):
        return None
    root = package.path.parent
    found = []
    for file in root.rglob("*.py"):
        parts = file.relative_to(root.parent).with_suffix("").parts
        is_private = any(part.startswith("_") and part != "__init__" for part in parts)
        if not is_private and _exports(file, name):
            found.append(".".join([*parts, name]).replace(".__init__", ""))
    return min(found, key=len, default=None)


def _exports(file: Path, name: str) -> bool:
    pattern = f'"{name}",' if file.name == "__init__.py" else rf"\n(class|def) {name}\b"
    return re.search(pattern, read_if_possible(file)) is not None


def _with_removals(problem: Problem, section: Mapping[str, Setting]) -> Problem:
    """Remove a key of a shipped config as torchtune does, with an override that begins with ~."""
    steps: list[str | AnyEdit] = []
    for step in problem.fix:
        if not isinstance(step, SpelledEdit) or step.value is not None:
            steps.append(step)
        elif step.spelling.form == "override" and section[step.name].source.kind == "file":
            steps.append("  " + quote(f"~{step.spelling.name}"))
        else:
            steps.append(step)
    return problem._replace(fix=steps)
