"""axolotl's pydantic schema [0.9 to 0.19]. It refuses values, but drops a key that it doesn't declare, in silence."""

import ast
import re
from collections.abc import Iterator

from preflight.core.edits import AnyEdit, SpelledEdit, Spelling
from preflight.core.text import closest, listing, shorten
from preflight.facts.command import Problem
from preflight.facts.declarations import Handover
from preflight.facts.training import Setting
from preflight.job.declarations import mistakes, typed, validators
from preflight.job.declarations.choices import Choices, choices_of, is_handled
from preflight.job.declarations.classes import PYDANTIC_BASE, Declared, Field, declared_by, read_members
from preflight.job.declarations.routes import Comparison, Surroundings, members_of
from preflight.job.declarations.source import Installed, strings_in

SLIP = 0.85  # how like a declared key a dropped one must be
DEEPEST_SECTION = 3
FSDP = "fsdp_config"
# What the newer schemas leave open, and the builder hands to the Trainer under another name.
FORWARDED = {"optimizer": "optim", "lr_scheduler": "lr_scheduler_type"}
BUILDER = "axolotl.core.builders.base"
ADAPTER_LOADER = "axolotl.loaders.adapter.load_adapter"


def compare(handover: Handover, around: Surroundings) -> Comparison | None:
    installed = around.installed
    definition = next(filter(None, map(installed.definition, handover.classes)), None)
    schema = read_members(installed, definition) if definition else None
    if schema is None:
        return None
    plugins = _plugins(handover)
    if not all(plugin.startswith("axolotl.") for plugin in plugins):  # another's may change the config first
        handover = handover._replace(certain=False)
    strict = handover.settings.get("strict")
    if strict and strict.value:  # then a flag may be passed over, and leave the file's value in force
        in_file = {name: each for name, each in handover.settings.items() if each.source.kind == "file"}
        handover = handover._replace(settings=in_file)
    handover = handover._replace(others=frozenset(_keys_of_plugins(installed, plugins)))

    problems = list(_section_problems(installed, handover, schema, 0))
    if around.job.framework:  # its own command, and not the module, whose parser takes either spelling
        problems += _misspelt_flags(installed, handover, schema)
    for name in FORWARDED:
        problems += _forwarded_problems(installed, handover, schema, name)
    if not any(_may_add_adapters(installed, plugin) for plugin in plugins):
        problems += _adapter_problems(installed, handover, schema)
    return Comparison(problems, checked=[handover.receiver])


def _plugins(handover: Handover) -> list[str]:
    setting = handover.settings.get("plugins")
    if setting is None or not setting.value:
        return []
    if isinstance(setting.value, list):
        return [str(plugin) for plugin in setting.value]
    return [str(setting.value)]


def _keys_of_plugins(installed: Installed, plugins: list[str]) -> Iterator[str]:
    """Yield the fields of the classes that each plugin's get_input_args names."""
    for plugin in plugins:
        definition = installed.definition(plugin)
        for dotted in strings_in(definition.text) if definition else ():
            arguments = installed.definition(dotted) if "." in dotted else None
            if arguments and (declared := read_members(installed, arguments)):
                yield from declared.names


def _may_add_adapters(installed: Installed, plugin: str) -> bool:
    definition = installed.definition(plugin)
    if definition is None or "(BasePlugin):" not in definition.text.partition("\n")[0]:
        return True
    return re.search(r"def \w*adapter", definition.text) is not None


def _section_problems(installed: Installed, handover: Handover, model: Declared, depth: int) -> Iterator[Problem]:
    yield from _dropped_keys(handover, model)
    for name, setting in handover.settings.items():
        field = model.fields.get(name)
        if field is None or setting.value is None:
            continue
        if name != FSDP and validators.is_rewritten(model, name):
            continue
        yield from _refused_value(installed, handover, model, name)
        if not isinstance(setting.value, dict) or depth >= DEEPEST_SECTION:
            continue
        inner = _model_of(installed, field)
        if inner is None:
            continue
        if name == FSDP:
            inner = _with_prefix(inner)
        section = handover._replace(settings=members_of(setting), others=frozenset())
        yield from _section_problems(installed, section, inner, depth + 1)


def _with_prefix(model: Declared) -> Declared:
    """Add FSDP's keys with "fsdp_" before them, which axolotl strips."""
    plain = {name: field for name, field in model.fields.items() if not any(validators.validators_of(model, name))}
    fields = {f"fsdp_{name}": field for name, field in plain.items()} | model.fields
    return model._replace(names=model.names | {f"fsdp_{name}" for name in model.names}, fields=fields)


def _model_of(installed: Installed, field: Field) -> Declared | None:
    definition = typed.class_of(installed, field)
    model = read_members(installed, definition) if definition else None
    if model and any(PYDANTIC_BASE in body.bases for body in model.lineages[0]):
        return model
    return None


def _dropped_keys(handover: Handover, model: Declared) -> Iterator[Problem]:
    """Warn of the file's keys that look like slips. Its own examples hold others that it drops, and do no harm."""
    known = model.names | handover.others
    source = "\n".join(body.definition.text for body in model.lineages[0])
    if re.search(r"""\bextra["']? ?[=:] ?["']allow""", source):
        return
    spoken_of = strings_in(source)  # as a validator does of an old name that it translates
    slips = {}
    for name, setting in handover.settings.items():
        is_dropped = name not in known and name not in spoken_of
        if not is_dropped or setting.source.kind != "file" or not setting.value:
            continue
        swapped = (each for each in sorted(known) if sorted(each) == sorted(name))
        meant = closest(name, known, SLIP) or next(swapped, None)
        if meant and meant not in handover.settings and not _differs_by_a_word(name, meant):
            slips[name] = meant
    if not slips:
        return
    edits: list[str | AnyEdit] = []
    for name, meant in list(slips.items())[: mistakes.MOST_CORRECTED]:
        edits += mistakes.correction(handover, name, handover, meant)
    shown = [shorten(name, mistakes.LONGEST_NAME) for name in slips]
    yield Problem(
        summary=f"the installed {handover.receiver} ignores {listing(shown, 2)}",
        cause=f"It drops a key that it doesn't declare, so {listing(slips.values())} would be left unset.",
        fix=["Use the nearest key that it has:", *edits],
        certain=False,
    )


def _misspelt_flags(installed: Installed, handover: Handover, schema: Declared) -> Iterator[Problem]:
    """Warn of flags that are nearly its own. It has one for each key, with hyphens only."""
    command_line = installed.code("axolotl.cli.args") + installed.code("axolotl.cli.main")
    typed_flags: list[str] = []
    edits: list[SpelledEdit] = []
    for name, setting in handover.settings.items():
        spelling = setting.spelling
        if spelling is None or spelling.form != "flag" or spelling.name.startswith(("--no-", "--no_")):
            continue
        meant = closest(name, schema.fields, SLIP)
        is_a_flag_of_the_command = meant != name and name in command_line
        if meant is None or is_a_flag_of_the_command or _differs_by_a_word(name, meant):
            continue
        if spelling.name != _flag(meant):
            typed_flags.append(spelling.name)
            edits += [SpelledEdit(name, None, spelling), _flag_edit(meant, schema.fields[meant], setting.value)]
    if edits:
        yield Problem(
            summary=f"the installed {handover.receiver} has no {listing(typed_flags, 2)}",
            cause="It refuses such a flag or hands it to the launcher, so the setting would not reach the job.",
            fix=["Use the nearest flag that it has:", *edits],
            certain=False,
        )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _flag_edit(name: str, field: Field, value: object) -> SpelledEdit:
    """Set a key by its flag. That of a plain bool takes no value, and has a --no- form."""
    if [ast.unparse(member) for member in typed.members_of_type(field)] != ["bool"]:
        return SpelledEdit(name, value, Spelling("flag", _flag(name)))
    return SpelledEdit(name, True, Spelling("switch", _flag(name if value else f"no_{name}")))


def _differs_by_a_word(name: str, other: str) -> bool:
    """Say whether one name has a whole word more, as another setting has, or one with a prefix."""
    words, other_words = set(name.split("_")) - {""}, set(other.split("_"))
    return words < other_words or other_words < words


def _refused_value(installed: Installed, handover: Handover, model: Declared, name: str) -> list[Problem]:
    setting = handover.settings[name]
    is_text = isinstance(setting.value, str)
    own = list(validators.validators_of(model, name))
    first = [validator for validator in own if validator.runs_first]
    if len(first) > 1:  # each gets what another returns
        return []
    if is_text and not first:  # a later validator would get the text converted
        if is_handled(model, name, setting.value):
            return []
        choices = typed.listed_by_type(installed, model.fields[name], setting.value)
        return typed.outside(name, setting, choices, handover)
    for validator in first or own[:1]:
        refusal = validators.refusal(installed, validator, setting.value)
        if refusal and refusal.choices:
            return typed.outside(name, setting, Choices(refusal.choices, enforced=True), handover)
        if refusal:
            return [_refused_setting(name, setting, refusal.message, handover)]
    return []


def _refused_setting(name: str, setting: Setting, message: str, handover: Handover) -> Problem:
    edits = [SpelledEdit(name, None, setting.spelling)] if setting.spelling else []
    cause = f'It would stop with "{message.strip()}"' if message else "Its validator would stop the job."
    return Problem(
        summary=f"the installed {handover.receiver} refuses {name}",
        cause=cause,
        fix=["Leave it out:", *edits],
        certain=handover.certain,
    )


def _open_text(installed: Installed, handover: Handover, schema: Declared, name: str) -> Setting | None:
    """Return a setting whose value is text that the schema lets through unchanged."""
    setting, field = handover.settings.get(name), schema.fields.get(name)
    if setting is None or field is None or not isinstance(setting.value, str) or not setting.value:
        return None
    if typed.listed_by_type(installed, field, setting.value) or validators.is_rewritten(schema, name):
        return None
    if any(validators.validators_of(schema, name)):
        return None
    return setting


def _forwarded_problems(installed: Installed, handover: Handover, schema: Declared, name: str) -> list[Problem]:
    """Hold a value to the Trainer's set, and to the few that axolotl serves by itself."""
    setting = _open_text(installed, handover, schema, name)
    builder = installed.code(BUILDER)
    if setting is None or not re.search(rf'\["{FORWARDED[name]}"\] = \(?\s*self\.cfg\.{name}\b', builder):
        return []
    if setting.value in strings_in(builder):
        return []
    arguments = declared_by(installed, ["transformers.TrainingArguments"])
    choices = choices_of(installed, arguments, FORWARDED[name], by_parser=False) if arguments else None
    if choices is None:
        return []
    field = schema.fields[name]
    own = _compared_with(rf"cfg\.{name}", builder)
    for member in typed.members_of_type(field):
        own += typed.words_of(installed, field.module, member)
    values = tuple(dict.fromkeys([*choices.values, *own]))
    return typed.outside(name, setting, choices._replace(values=values), handover)


def _adapter_problems(installed: Installed, handover: Handover, schema: Declared) -> list[Problem]:
    setting = _open_text(installed, handover, schema, "adapter")
    loader = installed.definition(ADAPTER_LOADER)
    if setting is None or loader is None or "raise NotImplementedError" not in loader.text:
        return []
    kinds = _compared_with("adapter", loader.text)
    if not kinds or setting.value in strings_in(loader.text) or is_handled(schema, "adapter", setting.value):
        return []
    return typed.outside("adapter", setting, Choices(tuple(kinds), enforced=True), handover)


def _compared_with(variable: str, code: str) -> list[str]:
    """Return the words that some code tests a variable for. `variable` is a pattern."""
    tests = re.findall(rf"\b{variable} (?:==|in) (.*):\n", code)
    return [word for test in tests for word in sorted(strings_in(test))]
