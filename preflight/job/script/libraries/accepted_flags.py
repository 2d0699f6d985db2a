"""Which flags a parser accepts, where it exits on any other."""

from preflight.facts.script import Parser
from preflight.job.script.flow import LibraryCall
from preflight.job.script.libraries.declared_parser import DeclaredParser, is_negatable
from preflight.job.script.libraries.trainers import is_arguments
from preflight.job.script.modules import Modules
from preflight.job.script.values import Class, Function, LibraryObject
from preflight.knowledge import versions

STRICT_METHODS = ("parse_args", "parse_args_into_dataclasses", "parse_args_and_config")
LENIENT_KEYWORDS = ("return_remaining_strings", "fail_with_unknown_args", "args_filename", "args_file_flag")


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
        fields = modules.trainer_fields(base.short_name) if base.library == "transformers" else frozenset()
        names |= fields
        if not fields:
            all_fields_seen = False
    if not all_fields_seen and any(is_arguments(base) for base in bases):
        names.add("local_rank")

    may_have_aliases = bool(parser.dataclasses) and modules.mention(b"aliases")
    return Parser(
        flags=frozenset(_option_flags(parser) | _field_flags(names, modules)),
        where=call.where,
        certain=call.reach.certain,
        abbreviations=parser.constructor.get("allow_abbrev") is not False,
        partial=not all_fields_seen or may_have_aliases or call.name == "parse_args_and_config",
        generated=bool(parser.dataclasses),
    )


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
