"""What a job asks of the installed libraries, and how that compares with what their source declares."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from preflight.core.edits import Code, Spelling
from preflight.facts.command import Problem
from preflight.facts.training import Setting

HF_PARSER_ROUTES = ("parser", "flags")


class Handover(NamedTuple):
    """Settings that reach installed classes, by a call or through a parser."""

    receiver: str  # as a report names it: "SFTConfig", "trl sft"
    classes: tuple[str, ...]  # dotted names, each of a class or of a variable that lists classes
    settings: Mapping[str, Setting]  # a value that was not seen is a guess
    # "parser" is HfArgumentParser, as is "flags", with a file's keys made flags too. Each of the last four is a
    # module of `job/declarations/routes/`.
    route: Literal["call", "parser", "flags", "axolotl", "argparse", "jsonargparse", "torchtune"] = "parser"
    others: frozenset[str] = frozenset()  # names that something else declares: the script, or a launcher
    ignored: frozenset[str] = frozenset()  # names that may be unknown without a finding
    registries: tuple[tuple[str, str], ...] = ()  # a setting, and the function or class that lists its values
    synonyms: tuple[tuple[str, ...], ...] = ()  # the names of one setting in different releases
    values_arrive: bool = True  # no code of the user's changes them on the way
    complete: bool = True  # what is not in `settings` keeps its default
    certain: bool = True
    pattern: Spelling | None = None  # how to add a setting
    where: str = ""  # of a call; or the script that takes the settings, if it is no installed module
    expressions: Mapping[str, Code] = {}  # the source of each keyword's value there


class ImportedName(NamedTuple):
    """What a line that is surely reached takes from a library."""

    module: str
    name: str  # empty for the module itself
    where: str


class KeyReview(NamedTuple):
    """The job's keys, keywords, values and imported names, against the installed packages' declarations."""

    problems: tuple[Problem, ...] = ()
    deepspeed_problems: tuple[Problem, ...] = ()
    checked: tuple[str, ...] = ()  # the receivers whose declarations were read
    unchecked: tuple[str, ...] = ()
