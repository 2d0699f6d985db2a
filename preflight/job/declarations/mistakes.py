"""Compares the settings that a job hands over with what their receiver declares, and words the fix."""

from collections.abc import Collection, Iterator
from typing import Any

from preflight.core.edits import AnyEdit, SpelledEdit
from preflight.core.text import listing, quote, shorten
from preflight.facts.command import Problem
from preflight.facts.declarations import HF_PARSER_ROUTES, Handover
from preflight.facts.training import Setting
from preflight.job.declarations.choices import Choices, choices_of, is_handled, registered, trackers
from preflight.job.declarations.classes import Declared
from preflight.job.declarations.source import Installed
from preflight.knowledge.renames import nearest, successor

MOST_CORRECTED = 12
LONGEST_NAME = 40


def unknown_names(
    handover: Handover, declared: Declared, config: tuple[Handover, Declared] | None, *, abbreviations: bool = True
) -> list[Problem]:
    """Report the names that the receiver refuses. `config` is the Trainer's arguments, where one may belong."""
    known = declared.names | handover.others
    refused = [name for name in handover.settings if not _is_taken(name, handover, declared, abbreviations)]
    if not refused:
        return []
    edits: list[str | AnyEdit] = []
    moves = ""
    for name in refused[:MOST_CORRECTED]:
        target, new_name = handover, _new_name(name, known, handover)
        if new_name and not handover.synonyms:  # a framework renames many at once, and the fix lists them
            moves += f" Its name for {name} is {new_name}."
        elif not new_name and config and (new_name := _name_in(config[1], name)):
            target = config[0]
            moves += f" {new_name} belongs to the Trainer's args."
        edits += correction(handover, name, target, new_name or _nearest_name(name, known))

    shown = [shorten(_as_typed(name, handover), LONGEST_NAME) for name in refused]
    if handover.route == "call":
        cause = f"{handover.where} passes {listing(shown)}, so each rank would stop with a TypeError."
    else:
        places = {_place(handover.settings[name]) for name in refused}
        cause = f"It stops at a setting that it doesn't declare: {listing(shown)}, in {listing(sorted(places))}."
    owner = "the script's parser" if handover.receiver == "parser" else f"the installed {handover.receiver}"
    return [
        Problem(
            summary=f"{owner} has no {listing(shown, 2)}",
            cause=cause + moves,
            fix=["Remove what it lacks, or use the nearest name that it has:", *edits],
            certain=handover.certain,
        )
    ]


def _new_name(name: str, known: Collection[str], handover: Handover) -> str | None:
    for names in handover.synonyms:
        if name in names:
            return next((each for each in names if each in known), None)
    return successor(name, known)


def _nearest_name(name: str, known: Collection[str]) -> str | None:
    """Find the name that was probably meant, which may be the same one in a section: max_len, for data.max_len."""
    last = name.rpartition(".")[2].replace("-", "_")
    namesakes = [each for each in known if each.rpartition(".")[2] == last]
    if len(namesakes) == 1:
        return namesakes[0]
    return nearest(name, known)


def _name_in(declared: Declared, name: str) -> str | None:
    if name in declared.names:
        return name
    return successor(name, declared.names)


def correction(handover: Handover, name: str, target: Handover, new_name: str | None) -> list[str | AnyEdit]:
    """Remove a setting, and give its value to `new_name` unless that has one."""
    setting = handover.settings[name]
    spelling = setting.spelling
    is_spread = _is_spread_from_a_config(name, handover)
    if handover.route == "call" and handover.pattern and not is_spread:
        spelling = handover.pattern.named(name)
    if spelling is None:
        return []
    edits: list[str | AnyEdit] = [SpelledEdit(name, None, spelling)]
    pattern = spelling if target is handover else target.pattern
    value = setting.value if setting.certain else None
    if pattern and pattern.form == "keyword":
        value = handover.expressions.get(name, value)
    rival = target.settings.get(new_name or "")
    is_taken = rival is not None and (rival.source.kind, setting.source.kind) != ("file", "flag")  # a flag overrules
    if new_name and pattern and value is not None and not is_taken:
        renamed = pattern.named(new_name)
        stands_in_a_section = is_spread or spelling.name.endswith(f".{name}")
        if target is handover and stands_in_a_section:
            renamed = spelling._replace(name=spelling.name.removesuffix(name) + new_name)
        if handover.route == "argparse" and isinstance(value, list):  # no word follows the flag, or several do
            edits.append("  " + " ".join(map(quote, [renamed.name, *value])))
        else:
            edits.append(SpelledEdit(new_name, value, renamed))
    return edits


def wrong_values(installed: Installed, handover: Handover, declared: Declared) -> Iterator[Problem]:
    """Report each value that is outside its closed set."""
    registries = dict(handover.registries)
    for name, setting in handover.settings.items():
        if name == "report_to" and isinstance(setting.value, list) and len(setting.value) == 1:
            setting = setting._replace(value=setting.value[0])
        if not setting.certain or not _may_be_a_choice(setting.value):
            continue
        by_parser = _is_flag(setting, handover) and name not in handover.others
        if name == "report_to" and handover.values_arrive:
            choices = trackers(installed)
        elif name in registries:
            choices = registered(installed, registries[name], str(setting.value))
        elif by_parser or handover.values_arrive:
            choices = choices_of(installed, declared, name, by_parser=by_parser)
        else:
            continue
        if choices is None or not is_outside(setting.value, choices):
            continue
        if not choices.enforced and name in handover.others:
            continue  # the script's subclass declares it anew
        if not choices.enforced and meant_value(setting.value, choices) is None:
            continue  # it is no slip, and the library may take more than it declares
        if by_parser or not is_handled(declared, name, str(setting.value)):
            edits = []
            if setting.spelling:
                edits.append(SpelledEdit(name, meant_value(setting.value, choices), setting.spelling))
            yield wrong_value(name, setting.value, choices, handover.receiver, edits, certain=handover.certain)


def is_outside(value: Any, choices: Choices) -> bool:
    if value is False:  # YAML reads a bare `no` so
        return "no" in choices.values
    return isinstance(value, str) and value not in choices.values


def meant_value(value: Any, choices: Choices) -> str | None:
    """Return the choice that was probably meant; None, which removes the setting, if none is near."""
    if value is False:
        return "no"
    by_lower_case = {choice.lower(): choice for choice in choices.values}
    text = value.lower()
    # cosine_with_warmup means cosine, though constant_with_warmup is nearer in spelling.
    stem = max((choice for choice in by_lower_case if text.startswith(f"{choice}_")), key=len, default=None)
    meant = nearest(text, by_lower_case, 0.9) or stem or nearest(text, by_lower_case, 0.6)
    return by_lower_case.get(meant or "")


def wrong_value(
    name: str, value: Any, choices: Choices, receiver: str, edits: Collection[Any], *, certain: bool
) -> Problem:
    verb = "takes" if choices.enforced else "declares"
    meant = meant_value(value, choices)
    ordered = sorted(choices.values, key=lambda choice: choice != meant)
    cause = f"The installed {receiver} {verb} only {listing(ordered)}."
    if value is False:
        cause += " YAML reads a bare no as false."
    advice = "Use the nearest:" if meant else "Use one of those, or leave it out:"
    return Problem(
        summary=f"{name} can't be {shorten(repr(value), LONGEST_NAME)}",
        cause=cause,
        fix=[advice, *edits],
        certain=certain and choices.enforced,
    )


def _may_be_a_choice(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value != "" and "${" not in value)


def _is_flag(setting: Setting, handover: Handover) -> bool:
    """Say whether argparse gets the setting as a flag."""
    if handover.route == "call":
        return False
    is_typed = setting.spelling is not None and setting.spelling.form in ("flag", "switch")
    return is_typed or handover.route == "flags"


def completed(name: str, known: Collection[str]) -> str:
    """Return the one known name that this abbreviates, or else the name itself."""
    completions = [each for each in known if each.startswith(name)]
    return completions[0] if len(completions) == 1 else name


def _is_taken(name: str, handover: Handover, declared: Declared, abbreviations: bool) -> bool:
    if name in declared.names or name in handover.others or name in handover.ignored:
        return True
    if not _is_flag(handover.settings[name], handover) or not abbreviations:
        return False
    if handover.route in HF_PARSER_ROUTES:
        name = name.replace("-", "_")
        if name in declared.names or _negates(name, declared):
            return True
    # argparse takes a prefix of one flag, and refuses a prefix of several.
    completions = [each for each in declared.names if each.startswith(name)]
    if not completions:
        return any(each.startswith(name) for each in handover.others)
    return len(completions) == 1


def _negates(name: str, declared: Declared) -> bool:
    """Say whether this is the --no_x that HfArgumentParser adds for a field which is on by default."""
    field = declared.fields.get(name.removeprefix("no_"))
    if field is None:
        return False
    default = field.default()
    return default is None or default.value is True


def _as_typed(name: str, handover: Handover) -> str:
    spelling = handover.settings[name].spelling
    if spelling and handover.route != "call":  # in a call, that is only where the value comes from
        return spelling.name
    return name


def _is_spread_from_a_config(name: str, handover: Handover) -> bool:
    """Say whether a call's keyword is a key of the user's config, as in `TrainingArguments(**cfg.train)`."""
    spelling = handover.settings[name].spelling
    if handover.route != "call" or name in handover.expressions or spelling is None:
        return False
    return (
        spelling.form in ("yaml key", "json key", "override") and spelling.name.lstrip("+").rpartition(".")[2] == name
    )


def _place(setting: Setting) -> str:
    if setting.source.kind == "file":
        return setting.source.where
    return "the command"
