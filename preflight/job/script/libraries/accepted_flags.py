"""Which flags and keys a parser accepts, where it exits on any other."""

from preflight.core.edits import Spelling
from preflight.facts.declarations import Handover
from preflight.facts.script import Parser
from preflight.facts.training import Setting
from preflight.job.arguments import file_key
from preflight.job.script.flow import LibraryCall
from preflight.job.script.libraries.declared_parser import DeclaredParser, is_negatable, option_name
from preflight.job.script.libraries.trainers import is_arguments
from preflight.job.script.modules import Modules
from preflight.job.script.values import ABSENT, Class, Function, LibraryObject
from preflight.knowledge import versions

STRICT_METHODS = ("parse_args", "parse_args_into_dataclasses", "parse_args_and_config")
LENIENT_KEYWORDS = ("return_remaining_strings", "args_filename", "args_file_flag")


def strict_parser(parser: DeclaredParser, call: LibraryCall, modules: Modules) -> Parser | None:
    """Describe a call that parses the command line. None where it may let through a flag that we didn't see."""
    is_lenient = call.name not in STRICT_METHODS or any(call.get(name) is not None for name in LENIENT_KEYWORDS)
    is_patched = not {"error", "exit"}.isdisjoint(parser.constructor.result.attrs)
    bases = _library_classes(parser)
    if parser.incomplete or is_lenient or is_patched or bases is None:
        return None

    names = _own_names(parser)
    all_fields_seen = True
    for base in bases:
        fields = _fields_of(base, modules)
        names |= fields
        if not fields:
            all_fields_seen = False
    if not all_fields_seen and any(is_arguments(base) for base in bases):
        names.add("local_rank")

    may_have_aliases = bool(parser.dataclasses) and modules.mention(b"aliases")
    flags = _option_flags(parser) | _field_flags(names, modules)
    may_be_lenient = False
    if call.name == "parse_args_and_config":
        flags.add("--config")
        may_be_lenient = "return_remaining_strings=return_remaining_strings" not in _trl_parser(modules)
    return Parser(
        flags=frozenset(flags),
        where=call.where,
        certain=call.reach.certain,
        abbreviations=parser.constructor.get("allow_abbrev") is not False,
        partial=not all_fields_seen or may_have_aliases or may_be_lenient,
        generated=bool(parser.dataclasses),
        takes_positionals=any(not option.args[0].startswith("-") for option in parser.options),
    )


def parser_handover(
    parser: DeclaredParser, call: LibraryCall, given: dict[str, Setting], modules: Modules
) -> Handover | None:
    """Describe what a call hands to the libraries' dataclasses. An unknown flag is left to `strict_parser`."""
    bases = _library_classes(parser)
    if not parser.dataclasses or bases is None or parser.incomplete or not call.reach.certain:
        return None
    from_file = {name: each for name, each in given.items() if each.source.kind == "file"}
    ignored = given.keys() - from_file.keys()
    if not _refuses_unknown_keys(call, modules):
        ignored = set(given)
    pattern = Spelling("flag")
    if call.name.endswith("_file") and from_file:
        pattern = file_key("", next(iter(from_file.values())).source.where)

    others = _own_names(parser) | {option_name(flag) for flag in parser.flags()} | set(parser.defaults)
    others |= {option.get("dest") for option in parser.options if isinstance(option.get("dest"), str)}
    if call.name == "parse_args_and_config":
        others |= {"config", "env"}
    subclasses = [cls for cls in parser.own_classes() if cls.base]
    return Handover(
        receiver="parser",
        classes=tuple(base.name for base in bases),
        settings=given,
        others=frozenset(others),
        ignored=frozenset(ignored),
        values_arrive=call.name != "parse_args" and all(cls.member("__post_init__") is ABSENT for cls in subclasses),
        pattern=pattern,
        where=call.where,
    )


def _refuses_unknown_keys(call: LibraryCall, modules: Modules) -> bool:
    """Say whether a call stops at a key of its file that no dataclass has."""
    if call.name.endswith("_file"):
        return call.get("allow_extra_keys", 1) in (None, False)
    if call.name != "parse_args_and_config" or call.args or call.get("return_remaining_strings") not in (None, False):
        return False
    is_default = call.get("fail_with_unknown_args") in (None, True)
    return is_default and "Unknown arguments from config file" in _trl_parser(modules)


def _trl_parser(modules: Modules) -> str:
    """Return the source of the installed TrlParser, whose releases differ in what they refuse."""
    definition = modules.installed.definition("trl.TrlParser")
    return definition.text if definition else ""


def _fields_of(cls: LibraryObject, modules: Modules) -> frozenset[str]:
    from preflight.job.declarations.classes import declared_by

    declared = declared_by(modules.installed, [cls.name])
    return declared.names if declared else frozenset()


def _library_classes(parser: DeclaredParser) -> list[LibraryObject] | None:
    """The classes of transformers and TRL that add fields to a parser. None where another library's may."""
    bases = []
    for cls in parser.dataclasses:
        if not isinstance(cls, Class):
            bases.append(cls)
        elif len(cls.library_bases) > 1:
            return None
        else:
            bases.append(cls.base)
    bases = [base for base in bases if base is not None]
    if all(isinstance(base, LibraryObject) and base.library in ("transformers", "trl") for base in bases):
        return bases
    return None


def _own_names(parser: DeclaredParser) -> set[str]:
    names = parser.own_fields()
    for cls in parser.own_classes():  # a field may be declared under an `if`
        names |= {name for name, member in cls.members.items() if not isinstance(member, Function)}
    return names


def _option_flags(parser: DeclaredParser) -> set[str]:
    flags = parser.flags() | {"-h", "--help"}
    for option in parser.options:
        if is_negatable(option):
            flags |= {"--no-" + flag[2:] for flag in option.args}
    return flags


def _field_flags(names: set[str], modules: Modules) -> set[str]:
    """The flags that HfArgumentParser makes of these fields."""
    names = names | {f"no_{name}" for name in names}
    flags = {f"--{name}" for name in names}
    if versions.HF_PARSER_TAKES_HYPHENS.holds_for(modules.version("transformers")):
        flags |= {flag.replace("_", "-") for flag in flags}
    return flags
