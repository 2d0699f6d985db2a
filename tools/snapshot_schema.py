"""Writes docs/schemas/snapshot.json from the facts' types: python tools/snapshot_schema.py"""

import json
import types
import typing
from collections.abc import Mapping
from pathlib import Path

from preflight.cluster.codec import field_names, required_names
from preflight.cluster.snapshots.storage import FACTS, KIND, SCHEMA, SnapshotFile

PLAIN = {bool: "boolean", int: "integer", float: "number", str: "string", Path: "string", type(None): "null"}


def schema_of(kind):
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if kind is typing.Any:
        return {}
    if kind in PLAIN:
        return {"type": PLAIN[kind]}
    if origin in (typing.Union, types.UnionType):
        if all(member in PLAIN for member in members):
            return {"type": [PLAIN[member] for member in members]}
        return {"anyOf": [schema_of(member) for member in members]}
    if origin is typing.Literal:
        return {"type": "string", "examples": list(members)}  # a later release may add to them
    if origin is Mapping:
        return {"type": "object", "additionalProperties": schema_of(members[1])}
    if origin is tuple and members[-1] is not ...:
        return {"type": "array", "prefixItems": list(map(schema_of, members)), "minItems": len(members), "items": False}
    if origin:
        return {"type": "array", "items": schema_of(members[0])}
    hints = typing.get_type_hints(kind)
    properties = {name: schema_of(hints[name]) for name in field_names(kind)}
    return {"type": "object", "required": required_names(kind), "properties": properties}


def snapshot_schema():
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A snapshot",
        **schema_of(SnapshotFile),
    }
    schema["required"].insert(0, "kind")
    facts = {"type": "object", "properties": {name: schema_of(fact) for name, fact in FACTS.items()}}
    schema["properties"] |= {"kind": {"const": KIND}, "schema": {"const": SCHEMA}, "facts": facts}
    return schema


def main():
    path = Path(__file__).parents[1] / "docs/schemas/snapshot.json"
    path.write_text(json.dumps(snapshot_schema(), indent=1) + "\n")


if __name__ == "__main__":
    main()
