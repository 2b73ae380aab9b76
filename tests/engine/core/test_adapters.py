"""LoRA adapters in the engine, with PEFT as the oracle."""

import gc
import signal
import weakref
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from specfleet_api.adapters import AdapterChoice
from specfleet_api.generation import InvalidRequest, Request
from specfleet_api.settings import EngineSettings, StartupError
from specfleet_engine.core.build import load_engine
from specfleet_engine.executor.leader import Leader
from specfleet_engine.llm import LLM
from specfleet_engine.loader.peft_adapter import fetch_adapter
from tests.support.adapters import peft_greedy, save_adapter
from tests.support.costs import assume_costs
from tests.support.engine import (
    LOOP,
    PLAIN,
    adaptive,
    ask,
    build,
    choices,
    fixed,
    forked,
    run,
    solo,
    stream,
    submit,
    watch_batches,
    watch_trees,
)
from tests.support.tiny_models import PHI3, VOCAB, save_model, save_tokenizer

PROMPTS = [tuple(range(40, 47)), tuple(LOOP.encode())]
TOKENS = 24
NAMES = ("", "all", "attention", "patterns")
"""The base model, and the adapters."""


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny):
    configs = {
        "all": {},
        "attention": {"r": 16, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
        "patterns": {"rank_pattern": {"up_proj": 1, "k_proj": 19}, "alpha_pattern": {"o_proj": 2}},
    }
    return {
        name: save_adapter(tmp_path_factory.mktemp(name), tiny.target, seed, **config)
        for seed, (name, config) in enumerate(configs.items())
    }


@pytest.fixture(scope="module")
def expected(tiny, adapters):
    """By name, PEFT's tokens for each prompt."""
    tokens = {name: peft_greedy(tiny.target, adapters.get(name), PROMPTS, TOKENS) for name in NAMES}
    assert len({reply for replies in tokens.values() for reply in replies}) == len(NAMES) * len(PROMPTS)
    return tokens


def asking(name, prompt=PROMPTS[0], max_tokens=TOKENS, **options):
    return replace(ask(prompt, max_tokens=max_tokens, **options), model=name)


def offer(engine, name, folder):
    engine.adapters.offer(name, engine.adapters.read(fetch_adapter(AdapterChoice(name, folder))))


def check_every_mix(engine, expected, policies):
    requests = [asking(name, prompt) for name in NAMES for prompt in PROMPTS]
    wanted = [reply for name in NAMES for reply in expected[name]]
    assert [reply.tokens for reply in solo(engine, requests)] == wanted
    for policy in policies:
        assert [reply.tokens for reply in run(engine, requests, policy)] == wanted


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_greedy_tokens_are_pefts_alone_and_mixed_in_a_batch_with_trees_and_the_prefix_cache(
    tiny, adapters, expected, backend
):
    engine = assume_costs(build(tiny.target, tiny.draft, backend=backend, adapters=adapters, kv_size="8Mi"))
    trees = watch_trees(engine)
    batches = watch_batches(engine)
    check_every_mix(engine, expected, [PLAIN, fixed(3), adaptive()])
    assert any(map(forked, trees)) and engine.stats.accepted_tokens and engine.stats.prefix_hits
    assert max(map(len, batches)) == len(NAMES) * len(PROMPTS)
    seeded = [asking(name, temperature=0.9, seed=1) for name in NAMES]
    assert run(engine, seeded, adaptive()) == solo(engine, seeded)


@pytest.mark.slow
@pytest.mark.full
def test_sharded_adapters_give_the_same_tokens_and_take_turns_in_the_slots(tiny, adapters, expected):
    settings = {"tensor_parallel": 2, "adapter_slots": 2, "kv_size": "8Mi", "max_tokens": 256}
    engine = assume_costs(build(tiny.target, tiny.draft, adapters=adapters, **settings))
    check_every_mix(engine, expected, [adaptive()])
    for name in ("attention", "all"):  # The workers drop the first, and are then sent it again.
        engine.adapters.offer(name, None)
    gc.collect()
    offer(engine, "new", adapters["attention"])
    replies = run(engine, [asking("new"), asking("patterns")])
    assert [reply.tokens for reply in replies] == [expected["attention"][0], expected["patterns"][0]]


@pytest.mark.slow
@pytest.mark.full
def test_a_worker_that_lags_fills_a_slot_before_it_drops_that_adapter(tiny, adapters, expected):
    class Waking(Leader):
        """Lets a frozen worker run once a question lies behind the commands that it has yet to read."""

        def ask(self, *question):
            asked = super().ask(*question)
            self.children[0].send_signal(signal.SIGCONT)
            return asked

    place = {"dtype": "float32", "device": "cpu", "threads": 1, "kv_size": "8Mi"}
    settings = EngineSettings(tiny.target, tensor_parallel=2, adapter_slots=2, **place)
    with closing(Waking(settings)) as leader:
        engine = load_engine(settings, leader=leader)
        offer(engine, "sql", adapters["all"])
        first = weakref.ref(engine.adapters.find(asking("sql")))
        leader.children[0].send_signal(signal.SIGSTOP)
        submit(engine, asking("sql"), "given up")
        engine.adapter_slots.admit()
        engine.abort("given up")
        engine.adapters.offer("sql", None)
        gc.collect()
        assert first() is None
        offer(engine, "legal", adapters["attention"])
        offer(engine, "sql", adapters["all"])  # It is still in its slot, which is not filled again.
        replies = run(engine, [asking("sql"), asking("legal")])
    assert [reply.tokens for reply in replies] == [expected["all"][0], expected["attention"][0]]


def save_multimodal(folder):
    layers = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    untied = {"tie_word_embeddings": False}
    text = layers | untied | {"vocab_size": VOCAB, "num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=layers, mm_tokens_per_image=4, **untied)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


@pytest.mark.parametrize("save", [partial(save_model, **PHI3), save_multimodal], ids=["fused matrices", "multimodal"])
def test_an_adapter_is_read_under_its_own_models_names(tmp_path, save):
    model = save(tmp_path / "model")
    adapter = save_adapter(tmp_path / "adapter", model)
    wanted = [peft_greedy(model, each, PROMPTS[:1], TOKENS)[0] for each in (adapter, None)]
    engine = build(model, adapters={"sql": adapter}, kv_size="8Mi", max_model_len=256)
    assert [reply.tokens for reply in run(engine, [asking("sql"), asking("")])] == wanted and wanted[0] != wanted[1]


def test_caches_go_by_an_adapters_weights_and_not_by_its_name(tiny, adapters, expected):
    engine = build(tiny.target, adapters={"sql": adapters["all"]}, kv_size="8Mi")

    def reply(name):
        (chunks,) = stream(engine, [asking(name, PROMPTS[1])], PLAIN)
        return tuple(token for chunk in chunks for token in chunk.token_ids), chunks[0].cached_tokens > 0

    assert [reply(""), reply("sql")] == [(expected[""][1], False), (expected["all"][1], False)]
    assert reply("sql") == (expected["all"][1], True)
    scope = engine.prepare(asking("sql")).scope
    offer(engine, "sql", adapters["attention"])
    assert reply("sql") == (expected["attention"][1], False)
    scopes = [scope, engine.prepare(asking("sql")).scope, engine.prepare(asking("")).scope]
    assert len({each.private_key("ngram") for each in scopes}) == 3


def test_pages_that_are_preempted_or_offloaded_come_back_to_their_own_adapter(tiny, adapters, expected):
    engine = build(tiny.target, adapters=adapters, kv_size="256Ki", host_offload="4Mi", max_model_len=256)
    check_every_mix(engine, expected, [PLAIN, adaptive()])
    assert engine.stats.swapped_in


def test_a_running_reply_keeps_an_adapter_that_is_replaced_or_removed_and_then_frees_it(tiny, adapters, expected):
    engine = build(tiny.target, adapters={"sql": adapters["all"]}, adapter_slots=1, kv_size="8Mi")
    first = weakref.ref(engine.adapters.find(asking("sql")))
    old = submit(engine, asking("sql"), "old")
    engine.step()
    offer(engine, "sql", adapters["attention"])
    new = submit(engine, asking("sql"), "new")
    engine.step()
    assert engine.stats.waiting_for_slot == 1
    engine.adapters.offer("sql", None)
    while engine.busy:
        engine.step()
    replies = [tuple(each.tokens[each.prompt_tokens :]) for each in (old, new)]
    assert replies == [expected["all"][0], expected["attention"][0]]
    del old
    run(engine, [asking("")])
    gc.collect()
    assert first() is None and not engine.adapters.info.adapters


def test_more_adapters_than_slots_take_turns_and_steady_traffic_starves_none(tiny, adapters, expected):
    engine = build(tiny.target, adapters=adapters, adapter_slots=2, kv_size="8Mi")
    check_every_mix(engine, expected, [adaptive()])
    replies = run(engine, [*choices(asking("all"), 2), *choices(asking("patterns"), 2), asking("attention")])
    assert [reply.tokens for reply in replies] == [
        expected[name][0] for name in ("all",) * 2 + ("patterns",) * 2 + ("attention",)
    ]

    engine.set_policy(PLAIN)
    numbers = count()

    def step_under_traffic():
        for name in ("all", "attention"):
            submit(engine, asking(name, max_tokens=4), f"steady-{next(numbers)}")
        engine.step()

    step_under_traffic()
    late = submit(engine, asking("patterns", max_tokens=1), "late")
    given_up = submit(engine, asking("patterns"), "given up")
    engine.step()
    engine.abort(given_up.id)
    for _ in range(4):
        step_under_traffic()
    assert late.tokens[late.prompt_tokens :] == [expected["patterns"][0][0]] and not given_up.output_tokens
    while engine.busy:
        engine.step()
    assert (engine.stats.waiting_for_slot, engine.pool.free) == (0, engine.pool.pages)


def test_a_reply_resumes_only_with_the_weights_that_began_it(tiny, adapters):
    engine = build(tiny.target, adapters=adapters, kv_size="8Mi")
    with pytest.raises(InvalidRequest, match="this is") as refusal:
        engine.prepare(Request("a", "Hi", model="all", fingerprint=engine.info.fingerprint))
    fingerprint = str(refusal.value).split()[-1]
    engine.prepare(Request("a", "Hi", model="all", fingerprint=fingerprint))
    for other in ("", "attention"):
        with pytest.raises(InvalidRequest, match="another model's"):
            engine.prepare(Request("a", "Hi", model=other, fingerprint=fingerprint))


def test_the_python_class_takes_adapters_at_the_start_and_later(tiny, adapters, expected, tmp_path):
    settings = {"dtype": "float32", "device": "cpu", "threads": 1, "kv_size": "8Mi"}
    llm = LLM(tiny.target, adapters={"sql": adapters["all"]}, **settings)

    def tokens(model, prompts=1):
        replies = llm.generate([PROMPTS[0]] * prompts, model=model, temperature=0, max_tokens=TOKENS, ignore_eos=True)
        return [reply.token_ids for reply in replies]

    llm.set_adapter("legal", adapters["attention"])
    assert tokens(["sql", "", "legal"], 3) == [expected[name][0] for name in ("all", "", "attention")]
    for wrong, message in (
        (save_adapter(tmp_path / "a", save_model(tmp_path / "wide", hidden_size=128)), "trained for another model"),
        (save_adapter(tmp_path / "b", tiny.target, target_modules=["q_proj"], r=65), "rank 65"),
    ):
        with pytest.raises(StartupError, match=message):
            llm.set_adapter("sql", wrong)
    assert tokens("sql") == [expected["all"][0]]
    llm.set_adapter("sql", None)
    with pytest.raises(InvalidRequest, match=r"model 'sql' is not loaded; use one of .*'legal'"):
        tokens("sql")
    with pytest.raises(StartupError, match="no room for adapters"):
        LLM(tiny.target, **settings).set_adapter("sql", adapters["all"])


def test_the_settings_read_every_form_and_write_flags():
    flags = ["sql=org/sql@v2", "legal=/models/a@b"]
    settings = EngineSettings("m", adapters=flags)
    assert settings.adapters == (AdapterChoice("sql", "org/sql", "v2"), AdapterChoice("legal", "/models/a@b"))
    assert settings == EngineSettings("m", adapters={"sql": "org/sql@v2", "legal": "/models/a@b"})
    assert settings.to_args() == [*(f"--adapter={each}" for each in flags), "--", "m"]
    for wrong, message in (
        ({"adapters": ["org/sql"]}, "write NAME=MODEL"),
        ({"adapters": "sql=org/sql"}, "give each adapter a name"),
        ({"adapters": ["a=x", "a=y"]}, "two adapters are named a"),
        ({"adapters": {"a b": "x"}}, "cannot be an adapter's name"),
        ({"adapters": {"a": None}}, "needs a hub id or a folder"),
        ({"adapters": [f"a{number}=x" for number in range(65)]}, "at most 64"),
        ({"max_adapter_rank": 8}, "needs --adapter or --adapter-slots"),
    ):
        with pytest.raises(StartupError, match=message):
            EngineSettings("m", **wrong)


@pytest.mark.parametrize("preempted", [False, True])
def test_a_request_that_waits_at_a_worse_priority_gives_up_its_slot(tiny, adapters, expected, preempted):
    engine = build(tiny.target, kv_size="4Mi", adapters=adapters, adapter_slots=1, max_sequences=2)
    engine.set_policy(PLAIN)
    batch_job = submit(engine, replace(asking("all"), priority=1), "batch job")
    if preempted:
        for _ in range(20):
            engine.step()
        engine.scheduler._preempt(batch_job)
    urgent = None
    for step in range(8 * TOKENS):  # The base model's requests always have a queue.
        while len(engine.scheduler.waiting) < 4:
            submit(engine, asking("", max_tokens=2), f"{step} {len(engine.scheduler.waiting)}")
        engine.step()
        urgent = urgent or submit(engine, asking("attention"), "urgent")
    assert tuple(urgent.tokens[urgent.prompt_tokens :]) == expected["attention"][0]
    assert not batch_job.finish_reason
    while engine.busy:
        engine.step()
    assert tuple(batch_job.tokens[batch_job.prompt_tokens :]) == expected["all"][0]
    assert batch_job.cached_tokens == 0


def test_a_request_that_is_aborted_after_giving_up_its_slot_leaves_no_pages(tiny, adapters):
    engine = assume_costs(build(tiny.target, tiny.draft, kv_size="4Mi", adapters=adapters, adapter_slots=1))
    engine.set_policy(fixed(2))
    batch_job = submit(engine, replace(asking("all"), priority=1), "batch job")
    for _ in range(4):
        engine.step()
    engine.scheduler._preempt(batch_job)
    submit(engine, asking("attention", max_tokens=1), "urgent")
    engine.step()
    assert batch_job in engine.adapter_slots.waiting and engine.pool.free < engine.pool.pages
    engine.abort(batch_job.id)
    assert (engine.busy, engine.pool.free) == (False, engine.pool.pages)
