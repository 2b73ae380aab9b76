"""Which replies a round trains on, and which it holds out. A reply's first token tells which file it came from."""

from types import SimpleNamespace

import pytest

from specfleet_api.settings import StartupError
from specfleet_engine.learning.dataset import HELD_OUT_TOKENS, select
from specfleet_engine.learning.examples import CONTEXT_TOKENS, REPLY_TOKENS, reply_tokens
from specfleet_store.samples import Origin, Sample, sample_files, write_samples
from specfleet_store.store import FolderStore

PIECES = {7: "seven", 8: "eight"}
ORIGIN = Origin("org/target", {"7": "seven"})


@pytest.fixture
def store(tmp_path):
    return FolderStore(tmp_path)


def write(store, at, prompts, length=20, origin=ORIGIN):
    write_samples(store, origin, [Sample([prompt], [at] * length) for prompt in prompts], captured_at=at)


def choose(store, max_tokens=100_000, learnt_until=None, files=None, parent_target=ORIGIN.target):
    parent = SimpleNamespace(target=parent_target, newest_sample_at=learnt_until) if learnt_until else None
    files = files or sample_files(store)
    return select(store, files, pieces=PIECES, vocabulary=10_000, max_tokens=max_tokens, parent=parent)


def prompts_of(dataset):
    training = {example.context[0] for example in dataset.training}
    return training, {reply[0].context[0] for reply in dataset.held_out}


def ages_of(dataset):
    return {example.reply[0] for example in dataset.training}


def test_a_prompt_that_is_held_out_stays_so_in_later_rounds(store):
    write(store, 1, range(200))
    first_training, first_held_out = prompts_of(choose(store))
    write(store, 2, range(400))
    dataset = choose(store)
    training, held_out = prompts_of(dataset)
    assert dataset.held_out_by_prompt
    assert 20 <= len(held_out) <= 60
    assert first_held_out <= held_out
    assert not held_out & (training | first_training)


def test_copies_of_a_held_out_reply_are_scored_once(store):
    write(store, 1, [*range(100)] * 3)
    dataset = choose(store)
    assert len(dataset.held_out) == len(prompts_of(dataset)[1])


@pytest.mark.parametrize("prompts", [[5], [1, 2, 3, 4]])
def test_traffic_with_few_prompts_is_held_out_by_reply(store, prompts):
    write(store, 1, prompts * (80 // len(prompts)))
    dataset = choose(store)
    assert not dataset.held_out_by_prompt
    assert (len(dataset.training), len(dataset.held_out)) == (72, 8)
    assert prompts_of(dataset)[0] == set(prompts)


def test_the_newest_replies_fill_the_budget(store):
    for at in range(1, 6):
        write(store, at, range(100 * at, 100 * at + 100))
    dataset = choose(store, max_tokens=3000)
    assert ages_of(dataset) == {4, 5}
    assert 2700 <= reply_tokens(dataset.training) <= 3000
    assert dataset.newest_sample_at == 5


@pytest.mark.parametrize("max_tokens", [4000, 100_000])
def test_a_quarter_of_a_round_is_what_the_parent_has_learnt(store, max_tokens):
    for at in range(1, 41):
        write(store, at, range(20 * at, 20 * at + 20))
    dataset = choose(store, max_tokens, learnt_until=30)
    old = [example for example in dataset.training if example.reply[0] <= 30]
    assert dataset.old_tokens == reply_tokens(old)
    assert dataset.old_tokens / reply_tokens(dataset.training) == pytest.approx(0.25, abs=0.04)
    assert reply_tokens(dataset.training) <= max_tokens
    again = choose(store, max_tokens, 30, files=[file for file in sample_files(store) if file.key in dataset.keys])
    assert again.digest == dataset.digest


def test_nothing_is_old_to_a_parent_of_another_target(store):
    write(store, 1, range(100))
    assert choose(store, learnt_until=5, parent_target="org/other").old_tokens == 0


def test_the_held_out_set_is_bounded(store):
    write(store, 1, range(1200), length=100)
    assert 0.9 * HELD_OUT_TOKENS < sum(map(reply_tokens, choose(store, 200_000).held_out)) <= HELD_OUT_TOKENS


def test_long_prompts_are_cut_and_charged_to_the_budget(store):
    write_samples(store, ORIGIN, [Sample([first, *range(5000)], [1] * 10) for first in range(100)], captured_at=1)
    dataset = choose(store, max_tokens=2000)
    assert {(len(example.context), example.context[-1]) for example in dataset.training} == {(CONTEXT_TOKENS, 4999)}
    assert 6000 < sum(len(example.context) for example in dataset.training) <= 4 * 2000


def test_a_system_prompt_that_all_share_is_hardly_charged(store):
    write_samples(store, ORIGIN, [Sample([*range(700), last], [1] * 40) for last in range(100)], captured_at=1)
    assert reply_tokens(choose(store, max_tokens=2000).training) > 1600


def test_a_long_reply_is_trained_on_in_stretches(store):
    write_samples(store, ORIGIN, [Sample([first], [*range(1300)]) for first in range(10)], captured_at=1)
    stretches = choose(store).training[:3]
    assert [token for example in stretches for token in example.reply] == [*range(1300)]
    assert [example.context[-1] for example in stretches[1:]] == [REPLY_TOKENS - 1, 2 * REPLY_TOKENS - 1]


def test_other_targets_and_corrupt_or_pruned_files_are_passed_over(store, tmp_path):
    write(store, 1, range(30), origin=Origin("org/earlier", {"7": "other"}))
    for at in (2, 3, 4, 5):
        write(store, at, range(100))
    files = sample_files(store)
    _, pruned, cut_short, _, garbled = (tmp_path / file.key for file in files)
    pruned.unlink()
    cut_short.write_bytes(cut_short.read_bytes()[:-30])
    garbled.write_bytes(b"\0" * 100)
    dataset = choose(store, files=files)
    assert (dataset.target, ages_of(dataset)) == (ORIGIN.target, {3, 4})
    assert vars(dataset.skipped) == {"corrupt_samples": 1, "corrupt_files": 1, "other_target_samples": 30}


def test_the_runtimes_may_name_different_pieces_of_one_tokenizer(store):
    write(store, 1, range(100), origin=Origin(ORIGIN.target, {"8": "eight"}))
    write(store, 2, range(100), origin=Origin(ORIGIN.target, {"8": "acht"}))
    write(store, 3, range(100))
    assert ages_of(choose(store)) == {1, 3}


def test_a_piece_may_be_spelt_as_the_text_that_it_stands_for(store):
    write(store, 1, range(100), origin=Origin(ORIGIN.target, {"7": " the", "8": "é"}))
    files = sample_files(store)
    dataset = select(store, files, pieces={7: "Ġthe", 8: "Ã©"}, vocabulary=1000, max_tokens=1000, parent=None)
    assert ages_of(dataset) == {1}


def test_too_little_data_is_an_error(store):
    with pytest.raises(StartupError, match="too little data: the store has no samples"):
        choose(store)
    write(store, 1, range(10))
    with pytest.raises(StartupError, match="too little data: the store has 200 tokens in 10 replies, and a round"):
        choose(store)
    write(store, 2, range(100))
    with pytest.raises(StartupError, match="0 tokens in 0 replies that the draft has not been trained on"):
        choose(store, learnt_until=2)


def test_another_tokenizer_is_an_error(store):
    write(store, 1, range(100), origin=Origin("org/target", {"7": "sieben"}))
    with pytest.raises(StartupError, match=r"tokenizer of org/target.* token 7 is 'sieben' there and 'seven' in the"):
        choose(store)
