"""Generate the reference pages from the commands and the pydantic models.

Usage: python docs/generate.py

Each page keeps its text above MARKER. Everything below MARKER is replaced.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import typer

from edge.cli import build_app
from edge.config import Config
from edge.daemon.cab_alerts import ADVICE_BY_KIND
from edge.feed.messages import PAYLOADS
from edge.files.atomic import write_atomically
from edge_training.recipe import RECIPES, Recipe

Schema = dict[str, Any]

DOCS_DIRECTORY = Path(__file__).parent
MARKER = "<!-- The rest is generated: edit the source, then run `python docs/generate.py`. -->"
BOUND_SYMBOLS = {"exclusiveMinimum": ">", "minimum": "≥", "exclusiveMaximum": "<", "maximum": "≤"}
MAX_SHOWN_BOUND = 1e15  # larger bounds only guard against integer overflow


def format_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    columns = list(header)
    lines = [columns, ["---"] * len(columns), *rows]
    escaped_lines = [[cell.replace("|", "\\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped_lines)


def resolve_schema(schema: Schema, root: Schema) -> Schema:
    """Return `schema` without its null alternative, and with its reference into `root` followed."""
    if "anyOf" in schema:
        [schema] = [option for option in schema["anyOf"] if option.get("type") != "null"]
    if "$ref" in schema:
        return root["$defs"][schema["$ref"].rpartition("/")[2]]
    return schema


def format_type(schema: Schema, root: Schema) -> str:
    schema = resolve_schema(schema, root)
    if "const" in schema:
        return f"`{schema['const']}`"
    if "enum" in schema and "enumDescriptions" not in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if "prefixItems" in schema:
        return f"{len(schema['prefixItems'])} {schema['prefixItems'][0]['type']}s"
    if "items" in schema:
        limit = f", at most {schema['maxItems']}" if "maxItems" in schema else ""
        return f"list of {resolve_schema(schema['items'], root)['type']}s{limit}"
    bounds = [
        f"{symbol} {schema[keyword]:g}"
        for keyword, symbol in BOUND_SYMBOLS.items()
        if schema.get(keyword, MAX_SHOWN_BOUND) < MAX_SHOWN_BOUND
    ]
    if "maxLength" in schema:
        bounds.append(f"≤ {schema['maxLength']} characters")
    return ", ".join([schema.get("format", schema["type"]), *bounds])


def format_default(key: str, model: Schema) -> str:
    if key in model.get("required", []):
        return "required"
    default = model["properties"][key].get("default")
    if isinstance(default, float) and default.is_integer():
        default = int(default)
    return "none" if default is None else f"`{json.dumps(default)}`"


def get_description(key: str, model: Schema) -> str:
    if description := model["properties"][key].get("description"):
        return description
    raise ValueError(f"{model['title']}.{key} needs Field(description=...) for the reference")


def get_nested_model(schema: Schema, root: Schema) -> Schema | None:
    """Return the model that `schema` holds, directly or in a list, or None."""
    schema = resolve_schema(schema, root)
    schema = resolve_schema(schema.get("items", schema), root)
    return schema if "properties" in schema else None


def format_docstring(text: str) -> str:
    return " ".join(text.split())


def generate_toml_sections(model: Schema, root: Schema, prefix: str = "") -> Iterator[str]:
    """Yield a table of the keys of `model`, then a section for each of its TOML tables.

    A nested model with its own description is one row. Without one, it gets a section.
    """
    properties = model["properties"]
    nested_models = {
        key: nested_model
        for key, schema in properties.items()
        if (nested_model := get_nested_model(schema, root)) and "description" not in schema
    }
    rows = [
        (
            f"`{key}`",
            format_type(schema, root).replace("object", "table"),
            format_default(key, model),
            get_description(key, model),
        )
        for key, schema in properties.items()
        if key not in nested_models
    ]
    yield format_table(("key", "type", "default", "description"), rows)
    for key, schema in properties.items():
        if "enumDescriptions" in schema:
            values = zip(schema["enum"], schema["enumDescriptions"], strict=True)
            yield format_table(
                (f"`{key}`", "meaning"), ((f"`{value}`", meaning) for value, meaning in values)
            )
    for key, nested_model in nested_models.items():
        schema = properties[key]
        yield f"## [[{prefix}{key}]]" if "items" in schema else f"## [{prefix}{key}]"
        sentences = [format_docstring(nested_model["description"])]
        if key in model.get("required", []):
            sentences.append("This table is required.")
        if "maxItems" in schema:
            sentences.append(f"At most {schema['maxItems']} are allowed.")
        yield " ".join(sentences)
        yield from generate_toml_sections(nested_model, root, f"{prefix}{key}.")


def generate_config_reference() -> Iterator[str]:
    schema = Config.model_json_schema()
    yield "## Top-level keys"
    yield from generate_toml_sections(schema, schema)


def generate_recipe_reference() -> Iterator[str]:
    rows = []
    for path in sorted(RECIPES.glob("*.toml")):
        comments = takewhile(lambda line: line.startswith("#"), path.read_text().splitlines())
        link = f"[`{path.stem}`](../training/edge_training/recipes/{path.name})"
        rows.append((link, " ".join(line.lstrip("# ") for line in comments)))
    yield "## Built-in recipes"
    yield format_table(("name", "description"), rows)
    schema = Recipe.model_json_schema()
    yield "## Top-level keys"
    yield from generate_toml_sections(schema, schema)


def generate_payload_rows(model: Schema, root: Schema, prefix: str = "") -> Iterator[list[str]]:
    for key, schema in model["properties"].items():
        presence = "yes" if key in model.get("required", []) else "no"
        yield [f"`{prefix}{key}`", format_type(schema, root), presence, get_description(key, model)]
        if nested_model := get_nested_model(schema, root):
            separator = "[]." if "items" in resolve_schema(schema, root) else "."
            yield from generate_payload_rows(nested_model, root, prefix + key + separator)


def generate_mqtt_reference() -> Iterator[str]:
    for topic_suffix, payload in PAYLOADS.items():
        schema = payload.model_json_schema()
        yield f"## {topic_suffix}"
        schema_link = f"[JSON Schema](schemas/{topic_suffix.replace('/', '-')}.json)"
        yield f"{format_docstring(schema['description'])} {schema_link}."
        header = ("key", "type", "required", "description")
        yield format_table(header, generate_payload_rows(schema, schema))
    kinds = PAYLOADS["alert"].model_json_schema()["properties"]["kind"]
    rows = [
        (f"`{kind}`", description, ADVICE_BY_KIND[kind])
        for kind, description in zip(kinds["enum"], kinds["enumDescriptions"], strict=True)
    ]
    yield "## Alert kinds"
    yield format_table(("`kind`", "cause", "advice on the cab page"), rows)


def format_parameter(usage: str, help_text: str) -> tuple[str, str, str]:
    """Split one line of `--help` into its usage, its description, and its default and range."""
    description, constraints = re.fullmatch(r"(?s)(.*?)\s*(?:\[([^][]*)\])?", help_text).groups("")
    usage = re.sub(r"<list\[(\w+)\]>", lambda match: f"<{match[1].lower()}>...", usage)
    constraints = constraints.replace("<=", " ≤ ").replace(">=", " ≥ ")
    return f"`{usage.replace(' range>', '>')}`", description, constraints


def generate_cli_reference() -> Iterator[str]:
    group = typer.main.get_command(build_app())
    summaries = [
        (f"[`{name}`](#edge-{name})", format_docstring(command.help.partition("\n\n")[0]))
        for name, command in group.commands.items()
    ]
    yield format_table(("command", "purpose"), summaries)
    for name, command in group.commands.items():
        context = typer.Context(command, info_name=name)
        usage = re.sub("[{}]", "", " ".join(command.collect_usage_pieces(context)))
        yield f"## edge {name}"
        yield f"`edge {name} {usage}`"
        yield format_docstring(command.help)
        records = [parameter.get_help_record(context) for parameter in command.params]
        rows = [format_parameter(*record) for record in records if record]
        yield format_table(("parameter", "description", "default and range"), rows)


GENERATORS = {
    "cli.md": generate_cli_reference,
    "config.md": generate_config_reference,
    "mqtt.md": generate_mqtt_reference,
    "recipes.md": generate_recipe_reference,
}


def render_page(file_name: str) -> str:
    """Return the up-to-date text of the page `file_name`."""
    introduction = (DOCS_DIRECTORY / file_name).read_text().partition(MARKER)[0]
    return "\n\n".join([introduction.rstrip(), MARKER, *GENERATORS[file_name]()]) + "\n"


if __name__ == "__main__":
    for page_name in GENERATORS:
        write_atomically(DOCS_DIRECTORY / page_name, render_page(page_name))
