"""Lists the public interface as (subject, item) pairs, and reads and writes interface.txt.

Anything that may be added without harm, such as a field, a flag or a choice, is an item of its own.
Required inputs form a single item, because adding one breaks existing callers. No item names a
class, and only settings and flags have their defaults recorded.
"""

import inspect
import json
import re
import textwrap
from pathlib import Path

import click
from click.testing import CliRunner

import preflight
from preflight.checks.catalogue import CATALOGUE
from preflight.importers.import_and_compare import Imported, Stragglers
from preflight.model.benchmarks import BENCHMARKS
from preflight.model.profile import Profile
from preflight.model.settings import Settings
from preflight.policy.enforcement import known_checks
from preflight_cli import main
from preflight_cli.burn_in.run import Outcome
from preflight_cli.doctor.findings import Diagnosis
from tests.support.processes import REPO
from tests.support.reports import finding
from tests.support.server import Server, database_url

RECORD = Path(__file__).with_name("interface.txt")

# What `--json` prints, where that is not a reply of the REST API.
JSON_OUTPUTS = {
    "import": Imported,
    "stragglers": Stragglers,
    "doctor": Diagnosis,
    "burn-in": Outcome,
}
# The manual does not show these bodies and replies. test_stored.py replays an old agent.
AGENT_ONLY = re.compile(r"/reports reply|/leave (body|reply)|/bench-slot reply")


def recorded():
    """Returns the pairs in interface.txt."""
    entries = re.findall(r"^(\S.*?):( .*|$)((?:\n .*)*)", RECORD.read_text(), re.M)
    return {(name, item) for name, *text in entries for item in ["", *"".join(text).split()]}


def write(pairs):
    """Writes interface.txt, with one entry for each subject."""
    entries = (" ".join([f"{name}:", *sorted(items - {""})]) for name, items in by_subject(pairs))
    layout = {"subsequent_indent": "    ", "break_on_hyphens": False, "break_long_words": False}
    RECORD.write_text("".join(textwrap.fill(entry, 120, **layout) + "\n" for entry in entries))


def unrecorded(pairs, record):
    """Returns the pairs to add to the record. An object that many replies hold is listed once."""
    subjects, known = by_subject(pairs), {name for name, _ in record}
    listed = [items for name, items in subjects if name in known]
    new = set()
    for name, items in subjects:
        is_nested = name.startswith(("route", "json")) and " ." in name
        if name in known or not (is_nested and items in listed):
            listed.append(items)
            new |= {(name, item) for item in items}
    return new - record


def by_subject(pairs):
    subjects = {}
    for name, item in pairs:
        subjects.setdefault(name, {""}).add(item)
    # A shared object is listed where it first appears, so GET routes come before the others.
    return sorted(subjects.items(), key=lambda e: (bool(re.match("json|route [^G]", e[0])), e[0]))


def current(folder):
    """Returns the pairs of the interface as it is now."""
    with Server(folder) as server:
        server.post(findings=[finding("fail")])
        openapi, metrics = (server.operator.get(path) for path in ("/openapi.json", "/metrics"))
    pairs = {
        *exports(),
        *commands(main.preflight, "command preflight"),
        *(("hooks", path.name) for path in (REPO / "deploy/bin").iterdir()),
        *json_outputs(folder),
        *routes(openapi.json()),
        *prometheus(metrics.text),
        *checks(),
        *toml_keys("settings", Settings),
        *toml_keys("profile", Profile),
    }
    return pairs | {(name, "") for name, _ in pairs}


def exports():
    yield from (("export", name) for name in preflight.__all__)
    for name in ("Report", "Finding", "Measurement", "Inventory"):
        yield from ((f"export {name}", field) for field in getattr(preflight, name).model_fields)
    yield from (("export Status", member) for member in preflight.Status.__members__)
    for name, member in (("Report", "to_json"), ("Report", "verdict"), ("Status", "is_problem")):
        if member in vars(getattr(preflight, name)):
            yield f"export {name}", member
    parameters = inspect.signature(preflight.check_node).parameters.values()
    yield from (("export check_node", each.name) for each in parameters)
    yield "export check_node", needs(each.name for each in parameters if each.default is each.empty)


def commands(command, subject):
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    names = {each: [*each.opts, *each.secondary_opts] for each in command.params}
    names |= {each: [f"ARG{position}"] for position, each in enumerate(arguments, 1)}
    yield subject, needs(names[each][0] for each in command.params if each.required)
    for parameter, spellings in names.items():
        for name in spellings:
            yield subject, name + value_of(parameter)
            choices = getattr(parameter.type, "choices", ())
            yield from ((f"{subject} {name} is one of", c.replace(" ", "+")) for c in choices)
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, f"{subject} {name}")


def value_of(parameter):
    if getattr(parameter, "is_flag", False):
        return ""
    many = "..." if parameter.multiple or parameter.nargs != 1 else ""
    return f":{parameter.type.name.split()[0]}{many}{default(parameter.default or None)}"


def json_outputs(folder):
    for command, model in JSON_OUTPUTS.items():
        schema = model.model_json_schema(mode="serialization")
        yield from fields(f"json {command} ", schema, schema.get("$defs", {}))
    arguments = {"token create": ["--role", "reader"], "backup": [str(folder / "copy.db")]}
    runner = CliRunner(env={"PREFLIGHT_DB": database_url(folder)})
    for command in ("checks", "token create", "token list", "backup"):
        words = [*command.split(), *arguments.get(command, ()), "--json"]
        output = runner.invoke(main.preflight, words, catch_exceptions=False).stdout
        for key, value in json.loads(output).items():
            yield f"json {command}", key
            if isinstance(value, list):
                yield from ((f"json {command} .{key}[]", inner) for inner in value[0])


def routes(openapi):
    definitions = openapi["components"]["schemas"]
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            yield from route(f"route {method.upper()} {path}", operation, definitions)


def route(subject, operation, definitions):
    query = [each for each in operation.get("parameters", ()) if each["in"] == "query"]
    body = operation.get("requestBody", {})
    properties = {each["name"]: each["schema"] for each in query}
    required = [each["name"] for each in query if each["required"]]
    yield subject, needs(required + ["body"] * body.get("required", False))
    yield from fields(f"{subject} ", {"properties": properties}, definitions)
    replies = [reply for status, reply in operation["responses"].items() if status < "300"]
    for part, message in [("body", body), *(("reply", reply) for reply in replies)]:
        if not AGENT_ONLY.search(f"{subject} {part}"):
            for content in message.get("content", {}).values():
                yield from fields(
                    f"{subject} {part} ", content["schema"], definitions, part == "body"
                )


def prometheus(text):
    for name, kind in re.findall(r"^# TYPE (preflight_\w+) (\w+)", text, re.M):
        yield f"prometheus {name}", kind
    for name, labels in re.findall(r"^(preflight_\w+)\{(.*)\} ", text, re.M):
        yield f"prometheus {name}", "by=" + ",".join(sorted(re.findall(r"([a-z]+)=", labels)))


def checks():
    yield from (("checks", name) for name in known_checks())
    for check in CATALOGUE:
        yield from ((f"check {check.id} thresholds", name) for name in check.thresholds)
    yield from (("metrics", name) for spec in BENCHMARKS.values() for name in spec.metrics)


def toml_keys(subject, model):
    schema = model.model_json_schema()
    return fields(f"{subject} ", schema, schema.get("$defs", {}), is_input=True, with_defaults=True)


def fields(path, schema, definitions, is_input=False, with_defaults=False):
    """Yields the fields and the allowed values of a JSON Schema, at every depth."""
    for branch in branches(schema, definitions):
        subject, properties = path.strip(), branch.get("properties", {})
        yield from (
            (f"{subject} is one of", value.replace(" ", "+")) for value in branch.get("enum", ())
        )
        if is_input and properties:
            yield subject, needs(branch.get("required", ()))
        for key, inner in properties.items():
            types = sorted({each.get("type", "any") for each in branches(inner, definitions)})
            shown = default(inner.get("default")) if with_defaults else ""
            yield subject, f"{key}:{'|'.join(types)}{shown}"
        nested = [(f".{key}", inner) for key, inner in properties.items()]
        nested += [(f"[{at}]", inner) for at, inner in enumerate(branch.get("prefixItems", ()))]
        nested += [("[]", branch.get(key)) for key in ("items", "additionalProperties")]
        nested += [("[]", inner) for inner in branch.get("patternProperties", {}).values()]
        for step, inner in nested:
            if isinstance(inner, dict):
                yield from fields(path + step, inner, definitions, is_input, with_defaults)


def branches(schema, definitions):
    """Returns the alternatives of a schema, with references followed."""
    alternatives = schema.get("anyOf", [schema])
    return [definitions.get(each.get("$ref", "").rpartition("/")[2], each) for each in alternatives]


def default(value):
    """Formats a default. Releases of pydantic differ in whether a whole number has a point."""
    if isinstance(value, str | bool):
        return f"={value}"
    return f"={value:.15g}" if isinstance(value, int | float) else ""


def needs(names):
    return "needs=" + (",".join(sorted(names)) or "nothing")
