"""/docs: the description as one page, with no script and nothing to fetch."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache

from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape

from preflight_server.http.openapi import REFUSALS, Json, complete
from preflight_server.http.routing import FeatureRouter

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
}
LIMITS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "maxLength": "up to {} characters",
    "maxItems": "up to {} items",
    "maxProperties": "up to {} keys",
}


def add_docs(app: FastAPI, routers: Sequence[FeatureRouter]) -> None:
    """Serves /openapi.json and /docs. Each is made when first asked for, not at the start."""
    generate = app.openapi
    document = cache(lambda: complete(generate(), routers))
    page = cache(lambda: render(document()))
    app.openapi = document  # type: ignore[method-assign]  # FastAPI's own way to extend it

    @app.get("/docs", include_in_schema=False)
    def get_docs() -> HTMLResponse:
        return HTMLResponse(page(), headers=HEADERS)


def render(document: Json) -> str:
    shapes = document["components"]["schemas"]

    def example_of(schema: Json) -> str:
        examples = shapes.get(_name(schema), {}).get("examples")
        return json.dumps(examples[0], indent=2) if examples else ""

    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    templates.filters |= {"kind": _kind, "limits": _limits, "prose": _prose, "example": example_of}
    operations = [
        operation | {"method": method.upper(), "path": path}
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    return templates.get_template("docs_page.html").render(
        document, operations=operations, shapes=dict(sorted(shapes.items())), refusals=REFUSALS
    )


def _name(schema: Json) -> str:
    return str(schema.get("$ref", "").rpartition("/")[2])


def _kind(schema: Json) -> Markup:
    """A schema's type in a few words, with a link to any shape that it names."""
    if name := _name(schema):
        return Markup('<a href="#{0}">{0}</a>').format(name)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return Markup(" or ").join(map(_kind, choices))
    if "enum" in schema or "const" in schema:
        return escape(" | ".join(map(json.dumps, schema.get("enum") or [schema["const"]])))
    if "prefixItems" in schema:
        return "[" + Markup(", ").join(map(_kind, schema["prefixItems"])) + "]"
    if "items" in schema:
        return "list of " + _kind(schema["items"])
    values = [schema.get("additionalProperties"), *schema.get("patternProperties", {}).values()]
    if typed := [value for value in values if isinstance(value, dict)]:
        return "map of " + _kind(typed[0])
    return escape(schema.get("format") or schema.get("type", "anything"))


def _limits(schema: Json) -> str:
    def phrases() -> Iterator[str]:
        for each in (schema, *schema.get("anyOf", ())):
            for key, phrase in LIMITS.items():
                if key in each and abs(each[key]) < 2**53:  # beyond lie only the types' own
                    yield phrase.format(f"{each[key]:,}".removesuffix(".0"))
        if schema.get("default") not in (None, "", [], {}):
            yield f"default {json.dumps(schema['default'])}"

    return ", ".join(phrases())


def _prose(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))
