"""Draws an OpenAPI document as one page that runs no script."""

import json
from importlib.resources import files

import jinja2

from lockstep.cluster.ingress.outputs.formatter import Json

_BOUNDS = {
    "minimum": "≥ {:g}",
    "exclusiveMinimum": "> {:g}",
    "maximum": "≤ {:g}",
    "exclusiveMaximum": "< {:g}",
    "minItems": "at least {}",
    "maxItems": "at most {}",
    "maxLength": "at most {} characters",
}


def draw_page(spec: Json) -> bytes:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"forms": _forms, "bounds": _bounds, "json": json.dumps}
    source = (files("lockstep.cluster.ingress") / "page" / "docs.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(source).render(spec=spec).encode()


def _forms(schema: Json) -> list[Json]:
    """Return each form that a value may take, with unions flattened and without repeats."""
    if not (union := schema.get("anyOf") or schema.get("oneOf")):
        return [schema]
    forms = [form for member in union for form in _forms(member)]
    return [form for nth, form in enumerate(forms) if form not in forms[:nth]]


def _bounds(schema: Json) -> str:
    return ", ".join(formatter.format(schema[key]) for key, formatter in _BOUNDS.items() if key in schema)
