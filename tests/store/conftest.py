import pytest


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def location(request, tmp_path):
    """An empty store of each kind."""
    return request.getfixturevalue("s3_url") if request.param == "s3" else str(tmp_path / "store")
