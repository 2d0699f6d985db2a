"""preflight list"""

import json

from preflight.catalog import discover
from preflight.cli.exits import Exit
from preflight.cli.options import Call, command
from preflight.report.layout import wrap


@command(words=False, only=("format",))
def app(call: Call) -> int:
    """List the checks, those of plugins included."""
    catalog = discover()
    sentences: dict[str, list[str]] = {id: [] for id in catalog.ids}
    for check in catalog.checks:
        sentences[check.id].append(check.description)
    described = {id: catalog.broken.get(id) or " ".join(filter(None, said)) for id, said in sorted(sentences.items())}
    if call.format == "json":
        records = [
            {"id": id, "description": text, "loaded": id not in catalog.broken} for id, text in described.items()
        ]
        call.emit(json.dumps({"schema": 1, "checks": records}, indent=2) + "\n")
    else:
        width = max(map(len, described), default=0) + 2
        call.emit("".join(f"{line}\n" for id, text in described.items() for line in wrap(text, id.ljust(width))))
    return Exit.OK
