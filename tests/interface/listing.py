"""Print the public interface, one item to a line. With `--add`, add the new items to interface.txt, and remove none.

A line is `owner: item`. No line names an internal module, so code can move without changing the list.
"""

import enum
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from importlib import import_module, metadata
from pathlib import Path
from typing import get_args, get_type_hints

import httpx
import pydantic
import typer
from prometheus_client.parser import text_string_to_metric_families

import blockport

STORED = Path(__file__).with_name("interface.txt")
ROOT = Path(blockport.__file__).parents[2]
# The manual shows these in use without importing them.
USED_IN_THE_MANUAL = [
    "blockport.model.cache.Cache",
    "blockport.model.config.TrainingOnly",
    "blockport.model.context.Context",
    "blockport.model.kernels.Backend",
    "blockport.model.kernels.Declined",
    "blockport.model.kernels.register_backend",
    "blockport.model.language_model.LanguageModel",
    "blockport.transformers.BlockportCache",
    "blockport.transformers.BlockportConfig",
    "blockport.transformers.BlockportForCausalLM",
]


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("blockport")


def find_class(name):
    """Import a class of the service that no public module exports, wherever it is defined."""
    (path,) = (path for path in (ROOT / "service").rglob("*.py") if f"\nclass {name}(" in path.read_text())
    return getattr(import_module(".".join(("blockport", *path.relative_to(ROOT).with_suffix("").parts))), name)


def function_lines(owner, function):
    yield f"{owner}: exists"
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    for index, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{owner}: takes any {each.kind.description} arguments"
        else:
            place = "" if each.kind is each.KEYWORD_ONLY else f" {index}"
            default = "required" if each.default is each.empty else f"default {each.default!r}"
            yield f"{owner}: {each.name}, {each.kind.description}{place}, {default}"


def class_lines(owner, kind):
    yield f"{owner}: exists"
    if issubclass(kind, Exception):
        yield from (f"{owner}: is a {base.__name__}" for base in kind.__mro__[1:-2])
    if issubclass(kind, pydantic.BaseModel):
        yield from (f"{owner}: field {name}" for name in kind.model_fields)
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if (name.startswith("_") and name != "__init__") or not callable(function) or not is_ours(function):
            continue
        if isinstance(member, property):
            yield f"{owner}: property {name}"
        else:
            yield from function_lines(f"{owner}.{name}", function)


def models_within(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel):
        yield annotation
        children = [field.annotation for field in annotation.model_fields.values()]
    else:
        children = get_args(annotation)
    for child in children:
        yield from models_within(child)


def choices_within(annotation):
    if isinstance(annotation, enum.EnumType):
        yield from (member.value for member in annotation)
    for child in get_args(annotation):
        yield from [child] if isinstance(child, str) else choices_within(child)


def schema_lines(owner, schema):
    """Give each field, type and allowed value of a JSON Schema a line, so that allowing more only adds lines."""
    if "$ref" in schema:
        yield f"{owner}: type {schema['$ref'].rpartition('/')[2]}"
    elif values := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        yield from (f"{owner}: value {json.dumps(value)}" for value in values)
    elif "type" in schema:
        yield f"{owner}: type {schema['type']}"
    if "default" in schema:
        yield f"{owner}: default {json.dumps(schema['default'])}"
    for choice in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from schema_lines(owner, choice)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            yield from schema_lines(f"{owner}[]", schema[key])
    for name, field in schema.get("properties", {}).items():
        yield f"{owner}: field {name}" + (", required" if name in schema.get("required", ()) else "")
        yield from schema_lines(f"{owner}.{name}", field)


def python_lines():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    imports = re.findall(r"^from (blockport\.model\S*) import ([\w, ]+)$", manual, re.M)
    paths = {f"{module}.{name}" for module, names in imports for name in names.split(", ")}
    for path in {*paths, *USED_IN_THE_MANUAL, *(f"blockport.{name}" for name in blockport.__all__)}:
        module, _, name = path.rpartition(".")
        value = getattr(import_module(module), name)
        if inspect.isclass(value):
            yield from class_lines(f"python {path}", value)
        elif inspect.isfunction(value):
            yield from function_lines(f"python {path}", value)
            for report in set(models_within(inspect.signature(value).return_annotation)):
                yield from (line for line in class_lines(f"report {report.__name__}", report) if ": field " not in line)
                yield from schema_lines(f"report {report.__name__}", report.model_json_schema(mode="serialization"))
        else:
            yield f"python {path}: exists"


def command_lines(owner, command):
    yield f"{owner}: exists"
    hints = get_type_hints(command.callback) if command.callback else {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        names = [f"argument {arguments.index(each)}"] if each in arguments else [*each.opts, *each.secondary_opts]
        kind = (
            "switch" if getattr(each, "is_flag", False) else "values" if each.multiple or each.nargs != 1 else "value"
        )
        for name in names:
            yield f"{owner}: {name}, {kind}, " + ("required" if each.required else f"default {each.default}")
            yield from (f"{owner} {name}: value {value}" for value in choices_within(hints.get(each.name)))
            if each.envvar:
                yield f"{owner} {name}: variable {each.envvar}"
    for name, child in getattr(command, "commands", {}).items():
        yield from command_lines(f"{owner} {name}", child)


def cli_lines():
    (script,) = metadata.entry_points(group="console_scripts", name="blockport")
    yield from command_lines("command blockport", typer.main.get_command(import_module(script.module).app))


def setting_lines():
    settings = find_class("Settings")
    schema = settings.model_json_schema()
    for name, field in schema["properties"].items():
        yield from schema_lines(f"setting {settings.model_config['env_prefix']}{name.upper()}", field)


def problem_lines():
    problem, kinds = find_class("Problem"), [Exception, blockport.BlockportError]
    for kind in kinds:
        kinds += kind.__subclasses__() if kind is not Exception else []
        error = kind.__new__(kind)
        error.report, error.problems = None, []  # `__init__` differs from class to class, so it is skipped.
        document = problem.of(error)
        yield f"problem {document.type}: status {document.status}"


def route_lines(openapi):
    for path, methods in openapi["paths"].items():
        for method, operation in methods.items():
            owner = f"route {method.upper()} {path}"
            for each in operation.get("parameters", ()):
                yield f"{owner}: {each['in']} {each['name']}" + (", required" if each.get("required") else "")
                yield from schema_lines(f"{owner} {each['name']}", each["schema"])
            yield from (f"{owner}: answers {status}" for status in operation["responses"])
            for part, body in {"request": operation.get("requestBody", {}), **operation["responses"]}.items():
                for media_type, content in body.get("content", {}).items():
                    yield from schema_lines(f"{owner} {part} {media_type}", content.get("schema", {}))
    for name, schema in openapi["components"]["schemas"].items():
        yield from schema_lines(f"schema {name}", schema)


def metric_lines(http):
    """A metric shows its labels only once it has a sample, so a conversion runs first."""
    files = [("files", (path.name, path.read_bytes())) for path in (ROOT / "examples" / "legacy-hybrid").iterdir()]
    http.post("/v1/models/team/old/revisions", files=files).raise_for_status()
    request = {"source": "team/old", "to": "fast-llm", "destination": "team/new", "verify": False}
    job = http.post("/v1/conversions", json=request).raise_for_status().json()
    while (status := http.get(f"/v1/jobs/{job['id']}").json()["status"]) in ("queued", "running"):
        time.sleep(0.1)
    assert status == "succeeded"
    for family in text_string_to_metric_families(http.get("/metrics").text):
        if family.name.startswith("blockport_") and not family.name.endswith("_created"):
            yield f"metric {family.name}: {family.type}"
            yield from (f"metric {family.name}: label {label}" for each in family.samples for label in each.labels)


def service_lines():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("BLOCKPORT_")}
    environment["BLOCKPORT_LOG_LEVEL"] = "warning"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "blockport", "serve", "--port", "0", "--data-dir", folder]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
            try:
                address = re.search(r"http://\S+", server.stdout.readline())[0]
                with httpx.Client(base_url=address, timeout=120, trust_env=False) as http:
                    return [*route_lines(http.get("/openapi.json").json()), *metric_lines(http)]
            finally:
                server.terminate()


if __name__ == "__main__":
    lines = {*python_lines(), *cli_lines(), *setting_lines(), *problem_lines(), *service_lines()}
    if "--add" in sys.argv:
        STORED.write_text("".join(f"{line}\n" for line in sorted({*lines, *STORED.read_text().splitlines()})))
    else:
        print(*sorted(lines), sep="\n")
