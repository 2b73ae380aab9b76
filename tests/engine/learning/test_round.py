"""Whole rounds on tiny models: what they learn, what they write, how they resume, and what they refuse."""

import itertools
import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from specfleet_api.settings import Device, StartupError, TransientStartupError
from specfleet_engine.learning.round import RoundSettings, Stopped, learn
from specfleet_store.drafts import CARD
from specfleet_store.samples import Sample, sample_files, write_samples
from specfleet_store.store import open_store
from tests.support.checkpoints import checkpoint, configure, save
from tests.support.engine import ask, build, fixed, oracle_logits, run, watch_trees
from tests.support.gguf import convert
from tests.support.replies import greedy_samples
from tests.support.tiny_models import MIXTRAL, save_model


class Killed(BaseException):
    pass


@pytest.fixture
def settings(tiny, store, tmp_path):
    return RoundSettings(str(store.root), tiny.useless_draft, str(tmp_path / "out"), 10_000, device=Device.CPU)


def stop_after(steps):
    done = itertools.count(1)
    return lambda: next(done) >= steps


def weights_of(folder):
    return load_file(Path(folder, "model.safetensors"))


def test_a_useless_draft_is_repaired_and_the_engine_speculates_with_it(tiny, settings, few_prompts, tmp_path):
    card = learn(settings)
    assert card.acceptance_before < 0.1 < 0.9 < card.acceptance_after
    assert card.report.wins
    assert json.loads(Path(settings.out, CARD).read_text())["trained_tokens"] == card.trained_tokens
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "store"]

    sample = few_prompts[1][0]
    engine = build(tiny.target, settings.out)
    trees = watch_trees(engine)
    (reply,) = run(engine, [ask(tuple(sample.prompt), max_tokens=len(sample.reply))], fixed(4))
    assert list(reply.tokens) == sample.reply
    assert len(trees) <= len(sample.reply) / 2


@pytest.mark.slow
@pytest.mark.parametrize("has_logprobs", [True, False])
def test_a_draft_gets_better_on_prompts_that_it_has_not_seen(tiny, settings, few_prompts, tmp_path, has_logprobs):
    samples = greedy_samples(tiny.target, 1000, reply_tokens=8)
    samples = samples if has_logprobs else [Sample(sample.prompt, sample.reply) for sample in samples]
    write_samples(open_store(str(tmp_path / "many")), few_prompts[0], samples, captured_at=1000)
    card = learn(replace(settings, store=str(tmp_path / "many"), draft=save_model(tmp_path / "noisy", noise=0.03)))
    assert card.held_out_by_prompt
    assert card.report.wins


@pytest.mark.parametrize("family", [{"tie_word_embeddings": True}, MIXTRAL], ids=["tied", "mixtral"])
def test_the_checkpoint_has_the_tensors_and_the_dtype_of_its_base(settings, few_prompts, tmp_path, family):
    base = Path(save_model(tmp_path / "base", seed=1, num_hidden_layers=1, **family))
    save(base, {name: value.bfloat16() for name, value in weights_of(base).items()}, dtype="bfloat16")
    configure(base, attn_implementation="org/kernel", auto_map={"AutoModelForCausalLM": "own.Model"})
    (base / "own.py").write_text("raise SystemExit('the code of a model ran')")
    learn(replace(settings, draft=str(base), max_tokens=1000))

    def layout(folder):
        return {name: (value.shape, value.dtype) for name, value in weights_of(folder).items()}

    assert layout(settings.out) == layout(base)
    assert {path.name for path in Path(settings.out).iterdir()} ^ {path.name for path in base.iterdir()} == {
        CARD,
        "own.py",
    }
    configure(settings.out, attn_implementation="sdpa", auto_map={})
    sample = few_prompts[1][0]
    assert oracle_logits(settings.out, sample.prompt)[-1].argmax() == sample.reply[0]


def test_a_later_round_mixes_in_old_samples(settings, store, few_prompts, tmp_path):
    learn(replace(settings, max_tokens=1000))
    write_samples(store, *few_prompts, captured_at=2000)
    card = learn(replace(settings, draft=settings.out, out=str(tmp_path / "second"), max_tokens=1000))
    assert (card.newest_sample_at, card.parent) == (2000, settings.out)
    assert 0.15 < card.old_tokens / card.trained_tokens < 0.3


def test_a_killed_round_resumes_with_the_same_data(tiny, settings, store, few_prompts, tmp_path, caplog):
    whole = learn(replace(settings, out=str(tmp_path / "whole")))
    steps = itertools.count(1)

    def die_at_step_20():
        if next(steps) == 20:
            raise Killed

    with pytest.raises(Killed):
        learn(settings, die_at_step_20, clock=itertools.count(step=10).__next__)
    assert not Path(settings.out).exists()
    write_samples(store, few_prompts[0], greedy_samples(tiny.target, 40, seed=1), captured_at=2000)
    with caplog.at_level(logging.INFO, "specfleet_engine"):
        resumed = learn(settings)
    assert "Resuming after step" in caplog.text
    assert "Step 1 of" not in caplog.text
    assert (resumed.trained_tokens, resumed.steps, resumed.newest_sample_at) == (
        whole.trained_tokens,
        whole.steps,
        1000,
    )
    torch.testing.assert_close(weights_of(settings.out), weights_of(tmp_path / "whole"), atol=0.01, rtol=0)
    assert not Path(f"{settings.out}.partial").exists()


@pytest.mark.parametrize("change", ["draft", "expired", "damaged"])
def test_a_checkpoint_that_no_longer_fits_is_dropped(tiny, settings, store, few_prompts, change):
    with pytest.raises(Stopped, match="after step 3 "):
        learn(settings, stop_after(3))
    with pytest.raises(Stopped, match="after step 4 "):
        learn(settings, stop_after(1))
    if change == "draft":
        settings = replace(settings, draft=tiny.draft)
    elif change == "expired":
        store.delete([file.key for file in sample_files(store)])
        write_samples(store, *few_prompts, captured_at=2000)
    else:
        path = Path(f"{settings.out}.partial", "checkpoint.safetensors")
        path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(Stopped, match="after step 1 "):
        learn(settings, stop_after(1))


def test_a_round_that_fails_while_it_writes_the_draft_can_be_run_again(settings):
    settings = replace(settings, max_tokens=1000)
    obstacle = Path(settings.out, "tokenizer.json")
    obstacle.mkdir(parents=True)
    with pytest.raises(StartupError, match="cannot read or write"):
        learn(settings)
    assert Path(settings.out, "model.safetensors").exists()
    assert not Path(settings.out, CARD).exists()
    obstacle.rmdir()
    assert learn(replace(settings, reuse=True)).report.wins


def test_a_folder_that_holds_files_is_refused_unless_its_draft_is_reused(settings, store):
    notes = Path(settings.out, "notes.txt")
    notes.parent.mkdir()
    notes.write_text("mine")
    with pytest.raises(StartupError, match="holds files already"):
        learn(replace(settings, reuse=True))
    notes.unlink()
    card = learn(replace(settings, max_tokens=1000))
    with pytest.raises(StartupError, match="holds a learned draft already"):
        learn(settings)
    shutil.rmtree(store.root)
    assert learn(replace(settings, reuse=True)) == card


def test_a_draft_that_cannot_be_trained_is_refused_and_nothing_is_left(tiny, settings, tmp_path):
    def changed(name, tensors=None, **config):
        folder = Path(shutil.copytree(tiny.draft, tmp_path / name))
        return save(folder, weights_of(folder) | (tensors or {}), **config)

    pickled = changed("pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    for draft, cause in [
        (changed("head", architectures=["LlamaForCausalLMEagle3"]), r"is a trained head \(eagle3\)"),
        (convert(tiny.draft, tmp_path / "draft.gguf")[0], "is GGUF, which cannot be trained"),
        (checkpoint(tmp_path, "gptq-4")[0], r"is quantised already \(gptq\)"),
        (pickled, "only safetensors weights are loaded"),
        (changed("deeper", num_hidden_layers=3), r"lack model\.layers\.2\."),
        (changed("nan", {"model.norm.weight": torch.full((64,), torch.nan)}), "model.norm.weight .* not finite"),
    ]:
        with pytest.raises(StartupError, match=cause) as raised:
            learn(replace(settings, draft=str(draft)))
        assert raised.value.exit_status == 78
        assert not list(tmp_path.glob("out*"))


@pytest.mark.slow
@pytest.mark.full
def test_samples_drafts_and_checkpoints_may_all_be_in_a_bucket(settings, few_prompts, s3_url):
    bucket = open_store(s3_url)
    write_samples(bucket, *few_prompts, captured_at=1000)
    first = replace(settings, store=s3_url, out=f"{s3_url}/drafts/v1/", max_tokens=1000)
    with pytest.raises(Stopped, match="after step 2 "):
        learn(first, stop_after(2))
    with pytest.raises(Stopped, match="after step 3 "):
        learn(first, stop_after(1))
    card = learn(first)
    assert {entry.key.split("/")[1] for entry in bucket.entries("drafts")} == {"v1"}
    assert learn(replace(first, reuse=True)) == card
    write_samples(bucket, *few_prompts, captured_at=2000)
    assert learn(replace(first, draft=first.out, out=f"{s3_url}/drafts/v2")).acceptance_before > 0.5

    with pytest.raises(StartupError, match="has no object there"):  # Outside the store, it is any model in a bucket.
        learn(replace(settings, draft=f"{s3_url}/drafts/v3"))
    with pytest.raises(StartupError, match="holds no learned draft"):
        learn(replace(settings, store=s3_url, draft=f"{s3_url}/drafts/v3"))
    with pytest.raises(StartupError, match="is a whole bucket"):
        learn(replace(settings, out=s3_url.removesuffix("some/prefix")))
    with pytest.raises(TransientStartupError, match="NoSuchBucket"):
        learn(replace(settings, store="s3://not-made-yet/samples"))
