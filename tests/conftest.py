import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.tiny import make_models  # imports torch, which most operator tests never need

    return make_models(tmp_path_factory.mktemp("tiny"))
