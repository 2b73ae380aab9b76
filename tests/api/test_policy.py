import pytest

from specfleet_api.policy import Policy


@pytest.mark.parametrize("switch", ["probe", "lookup"])
def test_a_quoted_false_is_refused_and_not_read_as_true(switch):
    assert getattr(Policy.from_json(f'{{"mode": "adaptive", "k": 4, "{switch}": false}}'), switch) is False
    with pytest.raises(ValueError, match="without quotes"):
        Policy.from_json(f'{{"mode": "adaptive", "k": 4, "{switch}": "false"}}')
