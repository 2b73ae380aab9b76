import os

import pytest

from specfleet_engine.executor.cost_model import CostCurve
from tests.engine.kernels.cuda.bare_host import BareHost, recorded_imports

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

if INTERPRETED:
    from tests.engine.kernels.cuda.interpreter import speed_up_interpreter

    speed_up_interpreter()


@pytest.fixture(scope="module", autouse=True)
def late_imports(tmp_path_factory):
    """Fails a module whose tests import, while they run, something that a bare GPU host lacks."""
    with recorded_imports() as statements:
        yield statements
    if statements and INTERPRETED:
        done = BareHost(tmp_path_factory.mktemp("bare_host")).python("-c", "\n".join(sorted(statements)))
        assert done.returncode == 0, f"`make gpu-check` would fail on a bare host:\n{done.stderr[-3000:]}"


@pytest.fixture(scope="module")
def untimed():
    """Skips an engine's timing of passes at start. Under the interpreter it would take long, and say nothing."""
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            patch.setattr(CostCurve, "timed", lambda *_, **__: CostCurve([1, 2], [1, 1]))
        yield


@pytest.fixture
def llguidance(late_imports):
    """For a test with a schema. It is skipped on a host without llguidance, and so may import it."""
    before = set(late_imports)
    yield pytest.importorskip("llguidance")
    late_imports.intersection_update(before)
