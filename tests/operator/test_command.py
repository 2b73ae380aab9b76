"""The flags of `specfleet operator`."""

import pytest
from typer.testing import CliRunner

from specfleet_cli.main import app


@pytest.mark.parametrize(
    "flag",
    ["--alert-expiry=0s", "--alert-expiry=15", "--alert-secret=name", "--lease=a/b/c", "--namespace=", "--pod=p"],
)
def test_a_bad_flag_is_named(flag, tmp_path):
    result = CliRunner().invoke(app, ["operator", "--port=0", f"--kubeconfig={tmp_path / 'absent'}", flag])
    assert result.exit_code == 2
    assert flag.partition("=")[0] in result.stderr
