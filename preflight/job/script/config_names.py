"""What the keys of a nested config say by their names alone, and which of its sections the Trainer gets whole."""

import re
from collections.abc import Mapping

from preflight.core.edits import Spelling
from preflight.facts.training import Setting
from preflight.job import vocabulary
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.values import FlagNumber, FlagText, LibraryObject

NAMES = {
    *(name for field in vocabulary.NAMES.values() for name in field.names),
    *vocabulary.LORA_SWITCHES,
    *vocabulary.FOUR_BITS,
    *vocabulary.EIGHT_BITS,
    *("bf16", "fp16", "mixed_precision", "precision"),
} - {"batch_size"}  # which in a config is as often that of all ranks together
NOT_OF_TRAINING = re.compile(
    r"(^|[._])(eval\w*|val|valid\w*|test|generat\w*|sampling|infer\w*|ref|reference|teacher|reward|tokenizer|logger)[._]"
)


def by_name(settings: Mapping[str, Setting]) -> dict[str, Setting]:
    """Guess what a config sets: `data.max_length` counts as max_length, and `model.path` as model_path."""
    found: dict[str, list[Setting]] = {}
    for key, setting in settings.items():
        *sections, last = key.split(".")
        if setting.value is None or NOT_OF_TRAINING.search(".".join([*sections, ""])):
            continue
        for name in {last, "_".join([*sections[-1:], last])} & NAMES:
            if name not in vocabulary.NAMES["model"].names or _names_a_model(name, setting):
                found.setdefault(name, []).append(setting)
    guesses = {}
    for name, candidates in found.items():
        typed = [each for each in candidates if each.source.kind == "flag"] or candidates
        if all(each.value == typed[0].value for each in typed):
            guesses[name] = typed[0].guessed()
    return guesses


def _names_a_model(name: str, setting: Setting) -> bool:
    """Under a vague name, only a path or a Hub id is taken for one: it may as well be "resnet50"."""
    return name.endswith("name_or_path") or "/" in str(setting.value)


def unique(settings: Mapping[str, Setting]) -> dict[str, Setting]:
    """The certain settings whose last name no other has, by that name."""
    found: dict[str, list[Setting]] = {}
    for key, setting in settings.items():
        found.setdefault(key.rpartition(".")[2], []).append(setting)
    return {name: each[0] for name, each in found.items() if len(each) == 1 and each[0].certain}


def unpacked_section(reader: Interpreter, made: LibraryObject) -> Spelling | None:
    """The pattern for a new key of the section that an object was made of, as by `**config.training`."""
    for name, value in made.attrs.items():
        spelling = value.origin.spelling if isinstance(value, FlagText | FlagNumber) else None
        if spelling is None or spelling.form not in ("override", "yaml key"):
            continue
        section, dot, last = spelling.name.lstrip("+").rpartition(".")
        prefix = section + dot
        keys = {key.removeprefix(prefix).partition(".")[0] for key in reader.parsed_settings if key.startswith(prefix)}
        if last != name or not keys or not keys - {"_target_", "_convert_"} <= made.attrs.keys():
            continue
        if spelling.form == "override" and "hydra" in reader.libraries:
            prefix = f"++{prefix}"
        return spelling._replace(name=prefix)
    return None
