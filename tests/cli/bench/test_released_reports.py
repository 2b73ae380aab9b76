"""Reports that release 0.2.0 saved. Users keep such files and compare them with new ones, so no key may change."""

import json

from pydantic import TypeAdapter
from typer.testing import CliRunner

from specfleet_cli.bench import page
from specfleet_cli.bench.report import Report
from specfleet_cli.main import app
from tests.support.paths import ROOT

RELEASE = ROOT / "tests/fixtures/release-0.2.0"


def test_a_saved_sweep_opens_whole_and_is_saved_again_to_the_byte():
    saved = (RELEASE / "bench-report.json").read_text()
    report = TypeAdapter(Report).validate_json(saved, strict=True)
    assert report.to_json() == saved
    html = page.render(report)
    assert [str(level.load) for level in report.levels] == ["2 at once", "20 req/s"]
    for level in report.levels:
        assert f"{level.tokens_per_s:,.1f}" in html
        assert f"{level.load}: 1 failed: HTTP 400" in html


def test_a_quality_report_has_the_keys_and_settings_of_a_saved_one(tiny, tmp_path):
    saved = json.loads((RELEASE / "bench-report-quality.json").read_text())
    flags = [f"--{name}={saved[name]}" for name in ("windows", "context", "scored", "needles")]
    flags += ["--kv-dtype=int8", "--eviction=H2O", "--kv-ratio=0.5", f"--json={tmp_path / 'out.json'}"]
    result = CliRunner().invoke(app, ["bench", "quality", tiny.target, f"--draft={tiny.draft}", *flags])
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "out.json").read_text())
    assert list(report) == list(saved)
    for row, saved_row in zip(report["settings"], saved["settings"], strict=True):
        assert list(row) == list(saved_row)
        assert (row["setting"], row["capacity"]) == (saved_row["setting"], saved_row["capacity"])
