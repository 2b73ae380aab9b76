"""The reference pages agree with the code."""

import re
from dataclasses import fields

import pytest
import typer

from specfleet_api.settings import EngineSettings, describe, flag
from specfleet_cli.main import app
from specfleet_cli.plan.hardware import GPUS
from tests.support.metric_names import ENDPOINTS, GATEWAYS, NAMES, WORKERS
from tests.support.paths import ROOT
from tools.reference import generated_pages


def table_rows(page, heading=None):
    """Maps the first name in each row of a page, or of one of its sections, to the row's other cells."""
    text = (ROOT / "docs" / page).read_text()
    if heading:
        text = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `([^`]+)`[^|]*\|(.*)\|$", text, re.MULTILINE)
    return {name: [cell.strip() for cell in cells.split("|")] for name, cells in rows}


def test_the_generated_pages_are_current():
    pages = generated_pages()
    assert {page.stem for page in pages} == {"chart", "commands", "endpoint", "metrics", "resource"}
    assert [page.name for page, text in pages.items() if page.read_text() != text] == [], "run `make generate`"


@pytest.mark.parametrize("page", ["chart", "commands", "endpoint", "metrics", "resource"])
def test_every_row_has_a_description(page):
    assert [name for name, cells in table_rows(f"reference/{page}.md").items() if not cells[-1]] == []


def test_every_flag_of_serve_is_listed_as_declared():
    rows = table_rows("reference/commands.md", "specfleet serve")
    for setting in fields(EngineSettings)[1:]:
        default, meaning = rows[flag(setting.name)]
        assert default.lower() == ("" if setting.default in (None, ()) else f"`{setting.default}`".lower())
        assert meaning.startswith(describe(setting.name))
    options = [name for option in typer.main.get_command(app).commands["serve"].params for name in option.opts]
    assert [name for name in options if name.startswith("--") and name not in rows] == []


@pytest.mark.parametrize(
    ("process", "names"),
    [
        ("Engine", NAMES - ENDPOINTS - GATEWAYS - WORKERS),
        ("Gateway", GATEWAYS),
        ("Endpoint", ENDPOINTS),
        ("Draft worker", WORKERS),
    ],
)
def test_the_listed_metrics_are_the_declared_ones(process, names):
    assert set(table_rows("reference/metrics.md", process)) == names


def test_the_gpus_are_listed_as_they_are():
    rows = table_rows("how-to/plan.md", "Devices")
    del rows["--gpu"]
    listed = {
        label.strip("`"): [name, *(float(figure.replace(",", "")) for figure in figures)]
        for name, (label, *figures) in rows.items()
    }
    assert listed == {
        label: [gpu.name, gpu.memory_bytes >> 20, gpu.bandwidth_gb_s, gpu.tflops, gpu.float32_tflops, gpu.link_gb_s]
        for label, gpu in GPUS.items()
    }
