"""What the script hands to the classes of transformers, TRL and PEFT, and imports from them."""

import ast
import re

from preflight.core.edits import Code, Spelling
from preflight.facts.declarations import Handover, ImportedName
from preflight.job.script import values
from preflight.job.script.evidence import ScriptEvidence, setting
from preflight.job.script.flow import LibraryCall
from preflight.job.script.reader import Reader
from preflight.job.script.values import ABSENT, MORE, UNKNOWN, Class, LibraryObject

LIBRARIES = ("transformers", "trl", "peft")
# Of these the imported names are judged too. Their classes are not.
ALSO_IMPORTED = ("accelerate", "datasets", "deepspeed", "liger_kernel")
# Importing one of these replaces classes of those libraries.
PATCHING = ("unsloth", "unsloth_zoo", "swift", "axolotl", "optimum", "ipex_llm", "mindnlp", "mindspeed")
CLASS_NAME = re.compile(r"([a-z_0-9]+\.)+[A-Z]\w*")


def find_handovers(reader: Reader) -> tuple[Handover, ...]:
    """Return what the script's parsers and calls surely hand to a library's class."""
    if _is_patched(reader):
        return ()
    certain = not may_shadow_libraries(reader)
    found = list(reader.parsers.handovers)
    for call in reader.calls:
        if _makes_library_class(call) and call.keywords and not _is_changed(reader, call.target.name):
            found.append(_handover(reader, call))
    return tuple(each._replace(certain=certain) for each in found)


def find_imported(reader: Reader) -> tuple[ImportedName, ...]:
    if _is_patched(reader) or "sys.modules" in reader.assigned:
        return ()
    imported = list(reader.imported)
    for call in reader.calls:
        library, _, name = call.target.name.partition(".")
        if name.isidentifier() and _is_sure(call) and _own_class(call) is None:  # as in transformers.AdamW(...)
            imported.append(ImportedName(library, name, call.where))
    return tuple(each for each in imported if _is_stock_module(reader, each.module))


def may_shadow_libraries(reader: Reader) -> bool:
    """Say whether the script may import another copy of a library than the installed one."""
    return reader.modules.mention(b"sys.path.insert", b"sys.path = ")


def trainer_without_eval_data(evidence: ScriptEvidence) -> str | None:
    """Return where the script's one Trainer is made, if that surely gets no eval_dataset."""
    call = evidence.trainer
    if call is None or len(evidence.trainers) > 1 or _is_patched(evidence.reader):
        return None
    if not _makes_library_class(call) or _own_class(call) or _is_changed(evidence.reader, call.target.name):
        return None
    may_be_positional = len(call.args) > 3 or MORE in call.args
    if may_be_positional or call.get("eval_dataset") is not None or call.result.attrs.get("eval_dataset") is not None:
        return None
    return call.where


def _is_patched(reader: Reader) -> bool:
    return reader.may_install or any(name in reader.libraries for name in PATCHING)


def _is_stock_module(reader: Reader, module: str) -> bool:
    library = module.partition(".")[0]
    if library in ALSO_IMPORTED and reader.path_extended:  # many projects have a `datasets` of their own
        return False
    return library in LIBRARIES + ALSO_IMPORTED and not _is_changed(reader, module)


def _is_changed(reader: Reader, dotted: str) -> bool:
    """Say whether the script assigns to an attribute of this module or class, or of one that holds it."""
    if any(dotted == name or dotted.startswith(f"{name}.") for name in reader.assigned):
        return True
    return reader.modules.mention(b".__init__ = ", b"setattr(transformers", b"setattr(trl", b"setattr(peft")


def _is_sure(call: LibraryCall) -> bool:
    is_suppressed = any(values.short_name(context) == "suppress" for context in call.reach.contexts)
    return call.reach.certain and not is_suppressed


def _own_class(call: LibraryCall) -> Class | None:
    """Return the script's subclass, where the call is that of its base's constructor."""
    return call.result.cls if isinstance(call.result, LibraryObject) else None


def _makes_library_class(call: LibraryCall) -> bool:
    if call.library not in LIBRARIES or not _is_sure(call) or not CLASS_NAME.fullmatch(call.target.name):
        return False
    own = _own_class(call)
    return not call.name.endswith("Parser") and (own is None or len(own.library_bases) == 1)


def _handover(reader: Reader, call: LibraryCall) -> Handover:
    own = _own_class(call)
    given = {name: value for name, value in call.keywords.items() if isinstance(name, str)}
    settings = {name: setting(value, call, key=name) for name, value in given.items()}
    ignored = {name for name, value in given.items() if not _surely_given(value, call.keywords)}
    return Handover(
        receiver=call.name,
        classes=(call.target.name,),
        settings=settings,
        route="call",
        others=frozenset(own.fields if own else ()),
        ignored=frozenset(ignored),
        values_arrive=own is None,
        complete=MORE not in call.keywords and MORE not in call.args and len(call.args) < 2,
        pattern=Spelling("keyword", where=call.where),
        where=call.where,
        expressions={str(node.arg): Code(ast.unparse(node.value)) for node in reader.keyword_nodes.get(call.where, ())},
    )


def _surely_given(value: object, keywords: dict[object, object]) -> bool:
    """Whether a keyword is passed on every path. A dict that unread code got hold of may have lost any key."""
    possible = values.options(value)
    may_be_removed = MORE in keywords and UNKNOWN in possible
    return ABSENT not in possible and not may_be_removed
