from argparse import Namespace

import pytest

from specfleet_api import policy as operator_policy
from specfleet_vllm.channel import Channel, Stats
from specfleet_vllm.engine_setup import set_up
from specfleet_vllm.lengths import batch_size_table, lengths_up_to
from specfleet_vllm.policy import K_LIMIT, Mode, Policy


def arguments(**speculation):
    return Namespace(
        speculative_config={"method": "draft_model", "num_speculative_tokens": 16} | speculation,
        max_num_seqs=None,
        data_parallel_size=1,
        scheduler_cls=None,
        worker_extension_cls=None,
    )


@pytest.mark.parametrize(("policy", "k"), [(Policy(k=6), 6), (Policy(), 4), (Policy(Mode.FIXED, 32), 16)])
def test_a_vllm_that_has_changed_serves_at_a_fixed_k(tmp_path, policy, k):
    args = arguments()
    setup = set_up(args, policy, tmp_path)
    assert "no longer defines Scheduler" in setup.fixed_because
    assert args.speculative_config == {"method": "draft_model", "num_speculative_tokens": k}
    assert setup.largest_k == k
    assert args.scheduler_cls is None


def test_a_fixed_k_of_zero_loads_no_draft(tmp_path):
    args = arguments()
    assert set_up(args, Policy(k=0), tmp_path).largest_k == 0
    assert args.speculative_config is None


def test_a_method_that_cannot_change_k_is_named(tmp_path):
    assert "suffix" in set_up(arguments(method="suffix"), Policy(), tmp_path).fixed_because


@pytest.mark.parametrize(
    ("speculation", "cause"),
    [
        ({"num_speculative_tokens": 33}, "from 1 to 32"),
        ({"num_speculative_tokens": "4"}, "from 1 to 32"),
        ({"num_speculative_tokens_per_batch_size": [[1, 8, 2]]}, "the plugin chooses K"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, speculation, cause):
    with pytest.raises(ValueError, match=cause):
        set_up(arguments(**speculation), Policy(), tmp_path)


@pytest.mark.parametrize("max_sequences", [1, 3, 32, 256, 1024])
@pytest.mark.parametrize("largest_k", [1, 5, 16, 32])
def test_the_table_covers_every_batch_size_once_and_each_length_that_fits(largest_k, max_sequences):
    table = batch_size_table(largest_k, max_sequences)
    assert [size for first, last, _ in table for size in range(first, last + 1)] == list(range(1, max_sequences + 1))
    assert sorted(length for *_, length in table) == lengths_up_to(largest_k, graphs=True)[-max_sequences:]


@pytest.mark.parametrize("mode", operator_policy.Mode)
def test_the_operators_policy_reaches_the_scheduler(monkeypatch, mode):
    monkeypatch.setenv("SPECFLEET_VLLM_CHANNEL", "")
    server = Channel.create(Policy())
    scheduler = Channel.open()
    sent = operator_policy.Policy(mode, operator_policy.K_LIMIT, probe=True, lookup=False)
    server.write_policy(Policy.from_json(sent.to_json()))
    assert scheduler.read_policy() == Policy(Mode(mode.value), K_LIMIT, probe=True, lookup=False)
    assert server.read_stats() == Stats()
    stats = Stats(trials=5, hits=4, decode_s=0.5, plain_s=1.5, level_cost=0, trials_per_position=[2] * K_LIMIT)
    scheduler.write_stats(stats)
    assert server.read_stats() == stats


@pytest.mark.parametrize(
    "text", ["", "[]", '{"k": 4}', '{"mode": "fixed", "k": 33}', '{"mode": "fixed", "k": 1, "probe": "false"}']
)
def test_a_bad_policy_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="is not a policy such as"):
        Policy.from_json(text)
