"""jsonargparse's CLI, which makes flags and keys of a function's parameters [4.30 to 4.41, as LitGPT uses it].

A dataclass is a section, a parameter without a default is a word of its own, and any other class is chosen by name.
"""

import re
from collections.abc import Mapping

from preflight.core.edits import SpelledEdit
from preflight.core.text import quote
from preflight.facts.command import Problem
from preflight.facts.declarations import Handover
from preflight.facts.training import Setting
from preflight.job.declarations import mistakes, typed
from preflight.job.declarations.choices import Choices
from preflight.job.declarations.classes import Declared, Field, read_class
from preflight.job.declarations.routes import Comparison, Surroundings, members_of
from preflight.job.declarations.source import Definition, Installed, Module

OWN_FLAGS = frozenset(("config", "print_config", "print_shtab", "help"))


def compare(handover: Handover, around: Surroundings) -> Comparison | None:
    installed = around.installed
    command = _command(installed, handover.classes[0])
    function = read_class(installed, command) if command else None
    if function is None:
        return None
    fields, sections = _with_sections(installed, function.fields)
    given = _spread(handover.settings, sections)
    problems = []
    for name, parameter in function.fields.items():
        is_positional = not parameter.text.endswith("= ...")
        if is_positional and name in given and given[name].source.kind == "flag":
            problems.append(_positional_as_flag(name, given.pop(name), handover))

    # Below any other parameter, the keys are those of a mapping or of the class that is chosen.
    below = {name for name in given if name.partition(".")[0].rstrip("+") in fields.keys() - sections}
    below |= {name for name in given if ".".join(name.split(".")[:2]).rstrip("+") in fields}
    names = frozenset(fields)
    all_given = handover._replace(settings=given, others=OWN_FLAGS, ignored=frozenset(below))
    problems += mistakes.unknown_names(all_given, Declared(names, fields, ()), None)
    for typed_name, setting in given.items():
        field = fields.get(mistakes.completed(typed_name, names))
        if field and isinstance(setting.value, str):
            choices = typed.listed_by_type(installed, field, setting.value)
            problems += typed.outside(typed_name, setting, choices, handover)
    if "data" in fields and "data" not in sections:
        problems += _class_problems(installed, handover, "data", fields["data"])
    return Comparison(problems, checked=[handover.receiver])


def _command(installed: Installed, dotted: str) -> Definition | None:
    """Find the function that a module's table of subcommands has for the last part of this name."""
    above, _, name = dotted.rpartition(".")
    module = installed.module(above)
    if module is None or module.imports.get("CLI") != ["jsonargparse.CLI"]:
        return None
    entry = re.search(rf'"{name}": (\w+),?\n', module.code)
    if entry is None or not re.search(r"\bCLI\(\w+\)", module.code):  # with no option that changes the syntax
        return None
    return installed.look_up(module, entry[1])


def _with_sections(installed: Installed, parameters: dict[str, Field]) -> tuple[dict[str, Field], set[str]]:
    """Return the parameters with their dataclasses' fields, as train.epochs, and the names of those sections."""
    fields, sections = dict(parameters), set()
    for name, parameter in parameters.items():
        definition = typed.class_of(installed, parameter)
        is_optional = "None" in parameter.text or "Optional" in parameter.text
        if definition is None or is_optional or "dataclass" not in definition.decorators:
            continue
        if declared := read_class(installed, definition):
            sections.add(name)
            fields |= {f"{name}.{key}": field for key, field in declared.fields.items()}
    return fields, sections


def _spread(settings: Mapping[str, Setting], sections: set[str]) -> dict[str, Setting]:
    """Give the keys of each section their dotted names. An empty mapping sets nothing, so is never refused."""
    spread: dict[str, Setting] = {}
    for name, setting in settings.items():
        if name in sections and isinstance(setting.value, dict):
            spread |= {f"{name}.{key}": member for key, member in members_of(setting).items()}
        else:
            spread[name] = setting
    return {name: setting for name, setting in spread.items() if setting.value != {}}


def _positional_as_flag(name: str, setting: Setting, handover: Handover) -> Problem:
    removal = [SpelledEdit(name, None, setting.spelling)] if setting.spelling else []
    return Problem(
        summary=f"the installed {handover.receiver} has no --{name}",
        cause="It takes that as a word of its own, and stops at the flag.",
        fix=["Give it without the flag:", *removal, f"  {handover.receiver} {quote(str(setting.value))} ..."],
    )


def _class_problems(installed: Installed, handover: Handover, name: str, field: Field) -> list[Problem]:
    """Judge the class that is chosen for a parameter, among those beside its type, and that class's arguments."""
    given = {key: each for key, each in handover.settings.items() if key.partition(".")[0] == name}
    given = _spread(_spread(given, {name}), {f"{name}.init_args"})
    chosen = given.get(f"{name}.class_path") or given.get(name)
    base = typed.class_of(installed, field)
    package = installed.module(base.module.name.rpartition(".")[0]) if base else None
    if chosen is None or package is None or not isinstance(chosen.value, str):
        return []
    prefix = f"{package.name}." if chosen.value.startswith(f"{package.name}.") else ""
    class_name = chosen.value.removeprefix(prefix)
    if not class_name.isidentifier() or class_name.lower() in typed.NULL_WORDS:
        return []
    if not _is_defined_in(package, class_name):
        classes = tuple(prefix + each for each in package.imports if each[0].isupper())
        return typed.outside(name, chosen, Choices(classes, enforced=True), handover)

    definition = installed.look_up(package, class_name)
    declared = read_class(installed, definition) if definition else None
    if declared is None:
        return []
    arguments = {}
    for key, setting in given.items():
        argument = key.removeprefix(name).removeprefix(".init_args").removeprefix(".")
        if argument.isidentifier() and argument not in ("class_path", "dict_kwargs", "help"):
            arguments[argument] = setting
    # These flags are not argparse's own, so none can be abbreviated.
    section = Handover(class_name, (), arguments, route="jsonargparse")
    return mistakes.unknown_names(section, declared, None, abbreviations=False)


def _is_defined_in(package: Module, class_name: str) -> bool:
    files = [Module(package.name, path) for path in package.path.parent.rglob("*.py")]
    return class_name in package.imports or any(re.search(rf"class {class_name}\b", file.code) for file in files)
