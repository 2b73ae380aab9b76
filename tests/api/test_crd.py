import pytest
import yaml

from specfleet_api.crd import generated_files
from specfleet_api.resource import SpeculativeDeployment
from specfleet_api.util.duration import seconds
from tests.support.paths import ROOT


def test_generated_files_match_the_models():
    stale = [str(file) for file, text in generated_files(ROOT).items() if file.read_text() != text]
    assert not stale, "run `python -m specfleet_api.crd`"


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda file: file.name)
def test_the_models_read_every_field_of_an_example(example):
    manifest = yaml.safe_load(example.read_text())
    spec = SpeculativeDeployment.model_validate(manifest).spec
    assert spec.model_dump(mode="json", by_alias=True, exclude_unset=True) == manifest["spec"]


@pytest.mark.parametrize(("text", "expected"), [("0s", 0), ("90s", 90), ("5m", 300), ("1h2m3s", 3723)])
def test_durations(text, expected):
    assert seconds(text) == expected
