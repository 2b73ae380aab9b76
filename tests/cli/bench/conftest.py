import pytest

from tests.support.server import Server


@pytest.fixture(scope="package")
def server(tmp_path_factory, tiny):
    """A server that always drafts three tokens, so that a sweep has speculation to report."""
    flags = [f"--draft={tiny.draft}", "--mode=fixed", "--k=3"]
    with Server(tmp_path_factory.mktemp("bench"), tiny.target, *flags) as server:
        yield server.wait_ready()
