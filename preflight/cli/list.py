"""preflight list"""

import json

from preflight.catalog import Catalog, discover
from preflight.cli.exits import Exit
from preflight.cli.options import Call, command
from preflight.report.layout import columns


@command(only=("format",))
def app(call: Call) -> int:
    """List the checks, those of plugins included."""
    catalog = discover()
    described = {id: catalog.broken.get(id) or _description(id, catalog) for id in sorted(catalog.ids)}
    if call.format == "json":
        records = [
            {"id": id, "description": text, "loaded": id not in catalog.broken} for id, text in described.items()
        ]
        call.emit(json.dumps({"schema": 1, "checks": records}, indent=2) + "\n")
    else:
        call.emit("\n".join(columns(list(described.items()))) + "\n")
    return Exit.OK


def _description(id: str, catalog: Catalog) -> str:
    """Describe an id by the first of its checks; one in the module of that name comes first."""
    checks = [check for check in catalog.checks if check.id == id and check.description]
    checks.sort(key=lambda check: not check.function.__module__.endswith(id.replace("-", "_")))
    return checks[0].description if checks else ""
