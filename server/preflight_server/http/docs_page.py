"""Serves /docs: the API reference as one page, which has no script and loads nothing else."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache

from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape

from preflight_server.http.openapi import ERROR_RESPONSES, Json, complete_document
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
    """Serve /openapi.json and /docs. Each is built on its first request."""
    generate = app.openapi
    document = cache(lambda: complete_document(generate(), routers))
    page = cache(lambda: _render(document()))
    app.openapi = document  # type: ignore[method-assign]  # FastAPI's own way to extend it

    @app.get("/docs", include_in_schema=False)
    def get_docs() -> HTMLResponse:
        return HTMLResponse(page(), headers=HEADERS)


def _render(document: Json) -> str:
    shapes = document["components"]["schemas"]

    def format_example(schema: Json) -> str:
        examples = shapes.get(_referenced_name(schema), {}).get("examples")
        return json.dumps(examples[0], indent=2) if examples else ""

    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    templates.filters |= {
        "kind": _format_type,
        "limits": _format_limits,
        "prose": _format_prose,
        "example": format_example,
    }
    operations = [
        operation | {"method": method.upper(), "path": path}
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    return templates.get_template("docs_page.html").render(
        document, operations=operations, shapes=dict(sorted(shapes.items())), errors=ERROR_RESPONSES
    )


def _referenced_name(schema: Json) -> str:
    return str(schema.get("$ref", "").rpartition("/")[2])


def _format_type(schema: Json) -> Markup:
    """Describe a schema's type in a few words, with a link to any model that it names."""
    if name := _referenced_name(schema):
        return Markup('<a href="#{0}">{0}</a>').format(name)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return Markup(" or ").join(map(_format_type, choices))
    if "enum" in schema or "const" in schema:
        return escape(" | ".join(map(json.dumps, schema.get("enum") or [schema["const"]])))
    if "prefixItems" in schema:
        return "[" + Markup(", ").join(map(_format_type, schema["prefixItems"])) + "]"
    if "items" in schema:
        return "list of " + _format_type(schema["items"])
    values = [schema.get("additionalProperties"), *schema.get("patternProperties", {}).values()]
    if typed := [value for value in values if isinstance(value, dict)]:
        return "map of " + _format_type(typed[0])
    return escape(schema.get("format") or schema.get("type", "anything"))


def _format_limits(schema: Json) -> str:
    def phrases() -> Iterator[str]:
        for variant in (schema, *schema.get("anyOf", ())):
            for key, phrase in LIMITS.items():
                if key in variant and abs(variant[key]) < 2**53:  # larger is a type's own limit
                    yield phrase.format(f"{variant[key]:,}".removesuffix(".0"))
        if schema.get("default") not in (None, "", [], {}):
            yield f"default {json.dumps(schema['default'])}"

    return ", ".join(phrases())


def _format_prose(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))
