"""The public interface as it is now, as lines that each make one promise.

Whatever may be added without harm, such as a field, a flag or a choice, has a line of its own.
What may not, such as a required field of a request, is in a line with its fellows.
"""

import inspect
import json
import re
from enum import Enum
from pathlib import Path

import click
from pydantic import BaseModel

import preflight
from preflight.checks.catalogue import CATALOGUE
from preflight.policy.modes import known_checks
from preflight.profile import Profile
from preflight.results.answers import Imported, Stragglers
from preflight.settings import Settings
from preflight.simulate.benchmarks import RDMA_METRIC, TYPICAL
from preflight_cli import main
from preflight_cli.burn_in.outcome import Outcome
from preflight_cli.doctor.notes import Diagnosis
from tests.support import processes
from tests.support.reports import finding
from tests.support.server import Server, database_url

RECORD = Path(__file__).with_name("interface.txt")

# What `--json` prints where that is no shape of the REST API.
PRINTED = {"import": Imported, "stragglers": Stragglers, "doctor": Diagnosis, "burn-in": Outcome}
BOUNDS = re.compile("format|pattern|(exclusiveM|m)(in|ax).*")


def recorded():
    return set(RECORD.read_text().splitlines())


def current(folder):
    with Server(folder) as server:
        server.post(findings=[finding("fail")])
        document, metrics = (server.operator.get(path) for path in ("/openapi.json", "/metrics"))
    return {
        *exports(),
        *commands(main.preflight, "preflight"),
        *(f"program {path.name}" for path in (processes.REPO / "deploy/bin").iterdir()),
        *printed(folder),
        *routes(document.json()),
        *prometheus(metrics.text),
        *checks(),
        *model("setting", Settings),
        *model("profile", Profile),
    }


def exports():
    for name in preflight.__all__:
        yield f"export {name}"
        value = getattr(preflight, name)
        if inspect.isfunction(value):
            yield from signature(f"export {name}", value)
        elif inspect.isclass(value):
            members = {key for key in vars(value) if not key.startswith(("_", "model_"))}
            members |= value.model_fields.keys() if issubclass(value, BaseModel) else set()
            members |= value.__members__.keys() if issubclass(value, Enum) else set()
            yield from (f"export {name}.{member}" for member in members)


def signature(subject, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{subject} needs {listed(p.name for p in parameters if p.default is p.empty)}"
    for place, each in enumerate(parameters):
        where = "by name" if each.kind is each.KEYWORD_ONLY else f"in place {place}"
        yield f"{subject} takes {each.replace(annotation=each.empty)}, {where}"


def commands(command, path):
    subject = f"command {path}"
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    names = {each: f"argument {place}" for place, each in enumerate(arguments, 1)}
    required = (names.get(each, each.opts[0]) for each in command.params if each.required)
    yield f"{subject} needs {listed(required)}"
    for argument, name in names.items():
        yield f"{subject} {name}: {value_of(argument)}"
    for option in (p for p in command.params if isinstance(p, click.Option)):
        for flag in (*option.opts, *option.secondary_opts):
            yield f"{subject} {flag}: {value_of(option)}"
            for choice in getattr(option.type, "choices", ()):
                yield f"{subject} {flag} may be {choice}"
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, f"{path} {name}")


def value_of(parameter):
    if getattr(parameter, "is_flag", False):
        return "flag"
    words = [parameter.type.name, *["many"] * (parameter.multiple or parameter.nargs != 1)]
    if parameter.default and isinstance(parameter.default, str | int | float):
        words.append(f"default {parameter.default}")
    return ", ".join(words)


def printed(folder):
    for command, shape in PRINTED.items():
        schema = shape.model_json_schema(mode="serialization")
        yield from fields(f"json {command} ", schema, schema.get("$defs", {}))
    samples = {
        "checks": (),
        "token create": ("--role", "reader"),
        "token list": (),
        "backup": (folder / "copy.db",),
    }
    for command, arguments in samples.items():
        database = {"PREFLIGHT_DB": database_url(folder)}
        result = processes.preflight(*command.split(), *arguments, "--json", env=database)
        for key, value in json.loads(result.stdout).items():
            yield f"json {command} .{key}"
            if isinstance(value, list):
                yield from (f"json {command} .{key}[].{inner}" for inner in value[0])


def routes(document):
    shapes = document["components"]["schemas"]
    for name, shape in shapes.items():
        yield from fields(f"shape {name}", shape, {})
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield from route(f"route {method.upper()} {path}", operation, shapes)


def route(subject, operation, shapes):
    parameters, body = operation.get("parameters", ()), operation.get("requestBody", {})
    required = [each["name"] for each in parameters if each["required"]]
    yield f"{subject} needs {listed(required + ['a body'] * body.get('required', False))}"
    for each in parameters:
        yield from fields(f"{subject} ?{each['name']}", each["schema"], {})
    for content in body.get("content", {}).values():
        yield from fields(f"{subject} body", content["schema"], {})
        for name in shapes_within(content, shapes):
            yield f"shape {name} needs {listed(shapes[name].get('required', ()))}"
    for status, answer in operation["responses"].items():
        for content in answer.get("content", {}).values() if status < "300" else ():
            yield from fields(f"{subject} {status}", content["schema"], {})


def shapes_within(schema, shapes):
    for name in re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(schema)):
        yield name
        yield from shapes_within(shapes[name], shapes)


def prometheus(text):
    for name, kind in re.findall(r"^# TYPE (preflight_\w+) (\w+)", text, re.M):
        yield f"prometheus {name}: {kind}"
    for name, labels in re.findall(r"^(preflight_\w+)\{(.*)\} ", text, re.M):
        yield f"prometheus {name} by {listed(re.findall(r'([a-z]+)=', labels))}"


def checks():
    yield from (f"check {name}" for name in known_checks())
    for check in CATALOGUE:
        yield from (f"check {check.id} threshold {name}" for name in check.thresholds)
    benchmarked = (metric for metrics in TYPICAL.values() for metric in metrics)
    yield from (f"metric {name}" for name in ("allreduce.busbw", RDMA_METRIC, *benchmarked))


def model(kind, table):
    schema = table.model_json_schema()
    yield f"{kind} needs {listed(schema.get('required', ()))}"
    yield from fields(f"{kind} ", schema, schema.get("$defs", {}))


def fields(subject, schema, inlined):
    """A JSON Schema. A reference is followed if it is in `inlined`, and otherwise named."""
    for branch in schema.get("anyOf", [schema]):
        name = branch.get("$ref", "").rpartition("/")[2]
        if name in inlined:
            yield from fields(subject, inlined[name], inlined)
            continue
        yield from (f"{subject} may be {value}" for value in branch.get("enum", ()))
        for key, inner in branch.get("properties", {}).items():
            yield from fields(f"{subject}.{key}", inner, inlined)
        items = branch.get("items"), branch.get("additionalProperties")
        for inner in (*items, *branch.get("patternProperties", {}).values()):
            if isinstance(inner, dict):
                yield from fields(f"{subject}[]", inner, inlined)
        for place, inner in enumerate(branch.get("prefixItems", ())):
            yield from fields(f"{subject}[{place}]", inner, inlined)
    if "properties" not in schema and not schema.get("$ref", "").endswith(tuple(inlined)):
        yield f"{subject}: {type_of(schema, inlined)}"


def type_of(schema, inlined):
    def one(branch):
        name = branch.get("$ref", "").rpartition("/")[2]
        kind = inlined[name]["type"] if name in inlined else name or branch.get("type", "any")
        bounds = (f" {key}={shown(branch[key])}" for key in sorted(branch) if BOUNDS.fullmatch(key))
        return kind + "".join(bounds) + (f" {branch['const']}" if "const" in branch else "")

    default = schema.get("default")
    is_shown = isinstance(default, str | int | float)
    kinds = " or ".join(map(one, schema.get("anyOf", [schema])))
    return kinds + (f", default {shown(default)}" if is_shown else "")


def shown(value):
    """Releases of pydantic and FastAPI differ in whether a whole number has a point."""
    return value if isinstance(value, str | bool) else f"{value:.15g}"


def listed(names):
    return ", ".join(sorted(names)) or "nothing"
