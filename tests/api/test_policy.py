import pytest

from specfleet_api.policy import Policy


@pytest.mark.parametrize("switch", ["probe", "lookup"])
def test_a_quoted_false_is_refused_and_not_read_as_true(switch):
    assert getattr(Policy.from_json(f'{{"mode": "adaptive", "k": 4, "{switch}": false}}'), switch) is False
    with pytest.raises(ValueError, match="without quotes"):
        Policy.from_json(f'{{"mode": "adaptive", "k": 4, "{switch}": "false"}}')


def test_an_objective_survives_json_and_none_leaves_no_key():
    policy = Policy(time_per_output_token_s=0.0203)
    assert Policy.from_json(policy.to_json()) == policy
    assert Policy().to_json() == '{"k": 4, "lookup": true, "mode": "adaptive", "probe": false}'


@pytest.mark.parametrize("value", ["-1", "NaN", "Infinity", "true", "null", '"20ms"'])
def test_an_objective_that_is_no_time_is_refused(value):
    with pytest.raises(ValueError, match="must be a number of seconds"):
        Policy.from_json(f'{{"mode": "adaptive", "k": 4, "time_per_output_token_s": {value}}}')
