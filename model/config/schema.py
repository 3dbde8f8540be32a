"""Running this module prints the config's JSON Schema, which editors use for completion."""

import ast
import inspect
import json
import textwrap
from itertools import pairwise
from typing import Any

from pydantic.json_schema import models_json_schema

from blockport.model.config.base import Config, Variant
from blockport.model.config.model import ModelConfig


def json_schema() -> dict[str, Any]:
    families = {family.__name__: family.variants for family in Variant.__subclasses__()}
    classes: list[type[Config]] = [ModelConfig, *(each for variants in families.values() for each in variants.values())]
    _, schema = models_json_schema([(config, "validation") for config in classes])

    def expand(node: Any) -> Any:
        """Replace the placeholder that `ByType` leaves by the choice of variants."""
        if isinstance(node, list):
            return [expand(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "family" not in node:
            return {key: expand(value) for key, value in node.items() if not _is_redundant(key, value)}
        choices = [
            {"$ref": f"#/$defs/{variant.__name__}", **({} if name == node["default_type"] else {"required": ["type"]})}
            for name, variant in families[node["family"]].items()
        ]
        return {"anyOf": choices}

    definitions = expand(schema["$defs"])
    for config in _with_subclasses(Config):
        for name, entry in definitions.get(config.__name__, {}).get("properties", {}).items():
            if text := _field_description(config, name):
                entry["description"] = text
    root = definitions.pop(ModelConfig.__name__)
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "blockport model config"}
    return {**header, **root, "$defs": definitions}


def _with_subclasses(config: type[Config]) -> list[type[Config]]:
    return [config, *(each for subclass in config.__subclasses__() for each in _with_subclasses(subclass))]


def _field_description(config: type[Config], name: str) -> str | None:
    """Read the docstring below a field. pydantic can too, but it does so on import, which doubles that time."""
    owner = next(base for base in config.__mro__ if name in inspect.get_annotations(base))
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
    except OSError:  # A class that was defined at a prompt has no source.
        return None
    for statement, below in pairwise(ast.iter_child_nodes(definition)):
        match statement, below:
            case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(text))) if field == name:
                return inspect.cleandoc(text)
    return None


def _is_redundant(key: str, value: object) -> bool:
    return (key == "title" and isinstance(value, str)) or (key == "default" and isinstance(value, dict))


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
