"""Compares the names that a script imports with those that the installed modules have."""

import re
from collections.abc import Iterable, Iterator

from preflight.core.edits import Fix
from preflight.facts.command import Problem
from preflight.facts.declarations import ImportedName
from preflight.job.declarations.exports import first_missing_module, lacks
from preflight.job.declarations.source import Installed, Module

MOST_REPORTED = 5


def missing_names(
    installed: Installed, imported: Iterable[ImportedName], until: float, certain: bool
) -> Iterator[Problem]:
    """Report each module and name that is surely gone, with where it is now or the nearest that there is."""
    reported: set[str] = set()
    for each in imported:
        library = installed.module(each.module.partition(".")[0])
        module = installed.module(each.module)
        declares_exports = any(source and source.imports for source in (library, module))
        if not declares_exports:  # it is absent, or a placeholder
            continue
        gone = None
        if module is None:
            gone = first_missing_module(installed, each.module)
        elif each.name and lacks(installed, module, each.name, until):
            gone = f"{each.module}.{each.name}"
        if gone is None or gone in reported:
            continue
        reported.add(gone)
        holder, _, name = gone.rpartition(".")
        yield Problem(
            summary=f"the installed {holder} has no {name}",
            cause=f"Each rank would stop at {each.where}, which asks for it.",
            fix=_fix(installed, each, module),
            certain=certain,
        )
        if len(reported) == MOST_REPORTED:
            return


def _fix(installed: Installed, imported: ImportedName, module: Module | None) -> Fix:
    library = imported.module.partition(".")[0]
    from preflight.knowledge.renames import MOVED

    line = MOVED.get(f"{imported.module}.{imported.name}") or _other_import(installed, imported, module)
    if line:
        return f"At {imported.where}, use this in its place:\n  {line}"
    return f"Do without it, or install the release of {library} that the script was written for."


def _other_import(installed: Installed, imported: ImportedName, module: Module | None) -> str | None:
    name = imported.name
    library = imported.module.partition(".")[0]
    if not name:
        return None
    for place in _usual_places(library, imported):
        other = installed.module(place)
        if other and (name in other.imports or re.search(rf"\n(class|def) {name}\b", other.code)):
            return f"from {place} import {name}"
    if module is None:
        return None
    known = module.names
    if auto := installed.module(f"{module.name}.models.auto.modeling_auto"):
        known |= {"AutoTokenizer", "AutoConfig", "AutoProcessor", *re.findall(r"\nclass (Auto\w+)", auto.code)}
    from preflight.knowledge.renames import nearest, successor

    meant = successor(name, known)
    if meant is None and not name.startswith("is_"):  # is_xpu_available asks another thing than is_tpu_available
        meant = nearest(name, known, 0.9)
    if meant is None or meant.lower()[:3] != name.lower()[:3]:  # PPOTrainer is no slip for DPOTrainer
        return None
    return f"from {module.name} import {meant} as {name}"


def _usual_places(library: str, imported: ImportedName) -> list[str]:
    """List the modules to which libraries move a name."""
    first_word = re.sub("(Trainer|Config)$", "", imported.name).lower()
    last_part = imported.module.rpartition(".")[2]
    below = ("utils", "integrations", f"integrations.{last_part}", "pytorch_utils", f"experimental.{first_word}")
    return [library, *(f"{library}.{name}" for name in below)]
