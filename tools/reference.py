"""Fills the tables in docs/reference/ from the declarations in the code. Run `python -m tools.reference`.

A page marks each table with `<!-- generated: NAME -->` and `<!-- end -->`. The text around them is edited in the page.
"""

import ast
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import typer
import yaml

from specfleet_api import metrics
from specfleet_api.crd import DEPLOYMENT_CRD, ENDPOINT_CRD, Crd, Schema, openapi_schema
from specfleet_cli.main import app
from specfleet_operator.controller.collector import build_registry
from specfleet_operator.controller.work_queue import WorkQueue

ROOT = Path(__file__).parents[1]

Row = tuple[str, ...]

_WRITTEN_LISTS = ("target.adapters", "tenants", "spillover", "selector.matchExpressions")
"""The lists of objects that users write, whose items' fields get rows too."""


def _table(header: Row, rows: Iterable[Row]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def _code(value: object) -> str:
    """Formats a value as inline code. Booleans, lists and maps are written as YAML."""
    if isinstance(value, bool | list | dict):
        value = yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=1000).splitlines()[0]
    return f"`{value}`" if value not in (None, "") else ""


def _field_values(field: Schema) -> str:
    """Describes what a field of the resource accepts."""
    if "enum" in field:
        return ", ".join(map(_code, field["enum"]))
    text: str = "list" if field["type"] == "array" else field["type"]
    if "minimum" in field:
        text += f" {'>' if field.get('exclusiveMinimum') else '≥'}{field['minimum']}"
    if "maximum" in field:
        text += f", ≤{field['maximum']}"
    return text


def _field_rows(parent: Schema, prefix: str = "") -> Iterator[Row]:
    for name, field in parent.get("properties", {}).items():
        default = "" if field["type"] == "object" else _code(field.get("default"))
        if name in parent.get("required", []):
            default = "required"
        yield _code(prefix + name), _field_values(field), default, field["description"]
        # The page describes `requests` and `limits` once, and likewise an amount's hours and money.
        if name not in ("resources", "meter") and list(field.get("properties", {})) != ["deviceHours", "money"]:
            yield from _field_rows(field, f"{prefix}{name}.")
        if prefix + name in _WRITTEN_LISTS:
            yield from _field_rows(field["items"], f"{prefix}{name}[].")


def _fields(crd: Crd, section: str) -> str:
    return _table(("Field", "Values", "Default", "Meaning"), _field_rows(openapi_schema(crd)["properties"][section]))


def _parameter_row(parameter: Any) -> Row:
    """Describes one option or argument of a command."""
    names = ", ".join(map(_code, [*parameter.opts, *parameter.secondary_opts]))
    if parameter.param_type_name == "argument":
        names = names.upper()
    if parameter.envvar:
        names += f" ({_code(parameter.envvar)})"
    meaning = " ".join(parameter.help.split())
    default = parameter.default
    if isinstance(default, Enum):
        meaning += f" One of {', '.join(_code(choice.value) for choice in type(default))}."
        default = default.value
    return names, "required" if parameter.required else _code(default), meaning


def _subcommands(group: Any, path: str) -> Iterator[tuple[str, Any]]:
    for name, command in getattr(group, "commands", {}).items():
        if command.hidden:
            continue
        yield f"{path} {name}", command
        yield from _subcommands(command, f"{path} {name}")


def _commands() -> str:
    """Writes a section for each command. Options that `serve` or the chart's values describe are only named."""
    root: Any = typer.main.get_command(app)
    serve = root.commands["serve"]
    serve_options = {_parameter_row(option) for option in serve.params if option.param_type_name == "option"}
    blocks = []
    for path, command in _subcommands(root, "specfleet"):
        rows = [_parameter_row(parameter) for parameter in command.params if not parameter.hidden]
        shared = [row for row in rows if row in serve_options and command is not serve]
        allow_lists = [row for row in rows if row[0].startswith("`--allow-")]
        blocks += [f"## {path}", " ".join(command.help.split())]
        if rows:
            described = [row for row in rows if row not in shared + allow_lists]
            blocks.append(_table(("Flag", "Default", "Meaning"), described))
        if allow_lists:
            names = ", ".join(row[0] for row in allow_lists)
            blocks.append(f"These repeatable flags are the chart's [`allowed*` lists](chart.md): {names}.")
        if shared:
            blocks.append(f"As for `serve`: {', '.join(row[0] for row in shared)}.")
    return "\n\n".join(blocks)


def _declared_metrics() -> Iterator[tuple[str, str]]:
    """Yields each name in `specfleet_api.metrics` with the docstring that follows it."""
    statements = ast.parse(inspect.getsource(metrics)).body
    for statement, following in pairwise([*statements, None]):
        match statement, following:
            case ast.Assign(value=ast.Constant(str(name))), ast.Expr(ast.Constant(str(description))):
                yield name, " ".join(description.split())
            case ast.Assign(value=ast.Constant(str(name))), _:
                yield name, ""


def _process_of(metric: str) -> str:
    kinds = ("gateway", "endpoint", "draft_worker")
    return next((kind for kind in kinds if metric.startswith(f"specfleet_{kind}_")), "engine")


def _metrics(process: str) -> str:
    rows = [(_code(name), meaning) for name, meaning in _declared_metrics() if _process_of(name) == process]
    return _table(("Metric", "Meaning"), rows)


def _operator_metrics() -> str:
    """Scrapes the operator's registry, over a stand-in for a controller that holds no resources."""
    registry = build_registry(queue=WorkQueue(1, MagicMock()), endpoints=WorkQueue(1, MagicMock()))
    rows = [
        (_code(family.name + ("_total" if family.type == "counter" else "")), family.documentation)
        for family in registry.collect()
        if family.name.startswith("specfleet_")
    ]
    return _table(("Metric", "Meaning"), rows)


def _value_rows(mapping: yaml.MappingNode, values: Any, lines: list[str], prefix: str = "") -> Iterator[Row]:
    """Yields a row for each chart value, which the comment above its key describes."""
    for key, node in mapping.value:
        above = takewhile(lambda line: line.lstrip().startswith("#"), reversed(lines[: key.start_mark.line]))
        comment = " ".join(line.lstrip("# ") for line in reversed(list(above)))
        name = prefix + key.value
        is_section = isinstance(node, yaml.MappingNode) and not node.flow_style
        if not is_section or name == "operator.resources":
            yield _code(name), _code(values[key.value]), comment
            continue
        if comment:
            yield _code(name), "", comment
        yield from _value_rows(node, values[key.value], lines, f"{name}.")


def _chart_values() -> str:
    text = (ROOT / "charts/specfleet/values.yaml").read_text(encoding="utf-8")
    rows = _value_rows(yaml.compose(text), yaml.safe_load(text), text.splitlines())
    return _table(("Value", "Default", "Meaning"), rows)


_SECTIONS: dict[str, Callable[[], str]] = {
    "spec": lambda: _fields(DEPLOYMENT_CRD, "spec"),
    "status": lambda: _fields(DEPLOYMENT_CRD, "status"),
    "endpoint-spec": lambda: _fields(ENDPOINT_CRD, "spec"),
    "endpoint-status": lambda: _fields(ENDPOINT_CRD, "status"),
    "commands": _commands,
    "engine-metrics": lambda: _metrics("engine"),
    "gateway-metrics": lambda: _metrics("gateway"),
    "endpoint-metrics": lambda: _metrics("endpoint"),
    "draft-worker-metrics": lambda: _metrics("draft_worker"),
    "operator-metrics": _operator_metrics,
    "chart-values": _chart_values,
}


def generated_pages() -> dict[Path, str]:
    """Returns what each page with a generated section should hold."""
    pages = {}
    for page in sorted(ROOT.glob("docs/reference/*.md")):
        text, sections = re.subn(
            r"(<!-- generated: (\S+) -->).*?(<!-- end -->)",
            lambda match: "\n".join([match[1], _SECTIONS[match[2]](), match[3]]),
            page.read_text(encoding="utf-8"),
            flags=re.DOTALL,
        )
        if sections:
            pages[page] = text
    return pages


if __name__ == "__main__":
    for page, text in generated_pages().items():
        page.write_text(text, encoding="utf-8")
        print(page.relative_to(ROOT))
