"""Finds the SpeculativeDeployments in a YAML or JSON file."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import count
from typing import Any, NamedTuple

import yaml

from specfleet_api.resource import GROUP, KIND, VERSION, Spec
from specfleet_cli.plan.errors import PlanError
from specfleet_cli.plan.fields import checked_spec, explain_unknown_field

MAX_NODES = 1_000_000
"""The most YAML nodes with every alias expanded. A few nested aliases could otherwise take hours to walk."""


class _Loader(yaml.CSafeLoader):
    """Parses with libyaml, which accepts tabs wherever kubectl does, and decodes UTF-8 and UTF-16 itself."""


# A bare `=` is a string to kubectl, but has a tag of its own in YAML 1.1.
_Loader.add_constructor("tag:yaml.org,2002:value", _Loader.construct_yaml_str)  # type: ignore[type-var]


class Resource(NamedTuple):
    """A SpeculativeDeployment whose spec has been checked."""

    name: str
    spec: Spec
    document: dict[str, Any]
    """The object as it is written."""


def read_manifest(data: bytes) -> list[Resource]:
    """Returns each SpeculativeDeployment. Objects of other kinds are ignored."""
    data = data.replace(b"\n" + BOM_UTF8, b"\n")  # joined files keep each part's mark, which would join a key
    try:
        nodes = count()
        for node in yaml.compose_all(data, _Loader):
            _check_nodes(node, nodes)
        objects = list(_objects(list(yaml.load_all(data, _Loader))))
        found = [_resource(each) for each in objects if _is_speculative_deployment(each)]
    except yaml.MarkedYAMLError as error:
        raise PlanError(_explain_syntax_error(error, data)) from error
    except yaml.YAMLError as error:
        raise PlanError(f"it is not UTF-8 text ({str(error).splitlines()[0]}); save it as UTF-8") from error
    except RecursionError as error:
        raise PlanError("it is nested too deeply, or an anchor holds itself") from error
    except (TypeError, ValueError) as error:  # a date that does not exist, or one that is used as a key
        raise PlanError(f"a value needs quotes: {error}") from error
    if not found:
        kinds = sorted({str(each.get("kind", "an object without a kind")) for each in objects})
        raise PlanError(f"it holds no {KIND}" + (f", only {', '.join(kinds)}" if kinds else ""))
    return found


def _explain_syntax_error(error: yaml.MarkedYAMLError, data: bytes) -> str:
    """Quotes the line, and names a likely cause that an editor does not show."""
    line = error.problem_mark.line if error.problem_mark else 0
    lines = data.decode(json.detect_encoding(data), errors="replace").splitlines()
    text = "".join(lines[line : line + 1])
    message = f"line {line + 1} is not valid YAML: {error.problem}, at {text!r:.80}"
    if "\t" in text:
        return f"{message}; indent with spaces"
    # A no-break space after a colon hides the key, which the parser notices only on a later line.
    for number, earlier in enumerate(lines[: line + 1], 1):
        if ":\xa0" in earlier:
            return f"{message}; line {number} has a no-break space after its colon"
    return message


def _check_nodes(node: yaml.Node, nodes: Iterator[int]) -> None:
    """Refuses a mapping with a repeated key, and a file of over `MAX_NODES` nodes.

    PyYAML would let the second of two equal keys win, and silently drop what is under the first.
    """
    if next(nodes) > MAX_NODES:
        raise PlanError(f"with its anchors written out, it has over {MAX_NODES:,} values")
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_nodes(item, nodes)
    elif isinstance(node, yaml.MappingNode):
        seen = []
        for key, value in node.value:
            if key.value in seen:
                raise PlanError(f"line {key.start_mark.line + 1}: {key.value} is given twice; merge the two")
            seen.append(key.value)
            _check_nodes(value, nodes)


def _objects(documents: list[Any]) -> Iterator[dict[str, Any]]:
    """Yields the Kubernetes objects in these documents, including those in a `List` from `kubectl get`."""
    for document in documents:
        if isinstance(document, dict) and isinstance(document.get("items"), list):
            yield from _objects(document["items"])
        elif isinstance(document, dict):
            yield document
        elif document is not None:
            raise PlanError(f"a document must be a Kubernetes object, not {document!r:.60}")


def _is_speculative_deployment(document: dict[str, Any]) -> bool:
    """Matches the kind, even misspelt, or the API group, so that a typo in one is reported and not skipped."""
    alike = get_close_matches(str(document.get("kind")), [KIND], cutoff=0.85)
    return bool(alike) or str(document.get("apiVersion")).startswith(f"{GROUP}/")


def _resource(document: dict[str, Any]) -> Resource:
    """Validates one object. An error starts with the name."""
    metadata = document.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    try:
        _check_top_level(document)
        if not name:
            raise PlanError("metadata.name is required")
        if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", str(name)):
            raise PlanError(
                "metadata.name must be at most 63 lower-case letters, digits and '-', and start with a letter"
            )
        return Resource(str(name), checked_spec(document.get("spec")), document)
    except PlanError as error:
        raise PlanError(f"{name or KIND}: {error}") from error


def _check_top_level(document: dict[str, Any]) -> None:
    known = ("apiVersion", "kind", "metadata", "spec", "status")
    unknown_fields = [explain_unknown_field("", str(key), known) for key in document if key not in known]
    if unknown_fields:
        raise PlanError("; ".join(unknown_fields))
    wrong_values = [
        f"{key} must be {wanted}, not {document.get(key)!r:.60}"
        for key, wanted in (("apiVersion", f"{GROUP}/{VERSION}"), ("kind", KIND))
        if document.get(key) != wanted
    ]
    if wrong_values:
        raise PlanError("; ".join(wrong_values))
