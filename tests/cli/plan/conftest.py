import json

import pytest
import yaml
from typer.testing import CliRunner

from specfleet_cli.main import app
from tests.support.plan import SHAPES, resource


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command where each shape is a folder that holds nothing but config.json."""
    monkeypatch.chdir(tmp_path)
    for name, config in SHAPES.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))

    def invoke(manifest, *flags):
        text = manifest if isinstance(manifest, str) else yaml.safe_dump(resource(manifest))
        return CliRunner().invoke(app, ["plan", "-f", "-", *flags], input=text, catch_exceptions=False)

    return invoke


@pytest.fixture
def plan(run):
    """Runs the command with `--json`, checks its exit status, and returns the one prediction."""

    def predicted(spec, *flags):
        result = run(spec, "--json", *flags)
        assert result.exit_code in (0, 3), result.output
        (prediction,) = json.loads(result.stdout)["predictions"]
        assert (result.exit_code == 3) == (prediction["fits"] is False)
        return prediction

    return predicted
