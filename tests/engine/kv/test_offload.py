"""The host tier."""

import pytest
import torch

from specfleet_api.settings import KvDtype, StartupError
from specfleet_engine.kernels.kv_formats import HeadFormat
from specfleet_engine.kv.pool import PageKey, PageKind
from tests.support.engine import LOOP, PLAIN, ask, build, fixed, run, solo, stream, submit
from tests.support.kv import PAGE_BYTES, push_out, watch_target

REQUESTS = [ask(f"prompt {index}", temperature=1, seed=index, max_tokens=120) for index in range(8)]
"""Together they need more pages than the pool has."""


def tiered(tiny, host_pages, pages=16, **settings):
    sizes = {"kv_size": str(pages * PAGE_BYTES), "host_offload": str(host_pages * PAGE_BYTES), "max_model_len": 256}
    return build(tiny.target, tiny.draft, **sizes | settings)


@pytest.fixture(scope="module")
def expected(tiny):
    return solo(build(tiny.target, prefix_caching=False), REQUESTS)


@pytest.mark.parametrize("policy", [PLAIN, fixed(4)])
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_preempted_requests_come_back_without_recomputation(tiny, expected, policy, prefix_caching):
    engine = tiered(tiny, 64, prefix_caching=prefix_caching)
    computed = watch_target(engine)
    assert run(engine, REQUESTS, policy) == expected
    assert engine.stats.preemptions > 3 and engine.stats.swapped_in > 3
    assert len(computed) + engine.stats.accepted_tokens == 8 * (8 + 119)
    assert prefix_caching or (engine.stats.host_used, engine.pool.cached) == (0, 0)


@pytest.mark.parametrize("host_pages", [1, 3])
def test_what_a_full_tier_loses_is_computed_again(tiny, expected, host_pages):
    engine = tiered(tiny, host_pages)
    computed = watch_target(engine)
    assert run(engine, REQUESTS, PLAIN) == expected
    assert len(computed) > 8 * (8 + 119)


@pytest.mark.parametrize("ahead", [False, True])
def test_a_cold_prefix_comes_back(tiny, ahead):
    engine = tiered(tiny, 64, mode="disabled")
    first = run(engine, [ask(LOOP)])
    if ahead:
        engine.pool.save_ahead(16)
        assert engine.stats.swapped_out == engine.pool.cached == 14
    run(engine, [ask("x" * 200, max_tokens=56)])
    (chunks,) = stream(engine, [ask(LOOP)])
    assert tuple(token for chunk in chunks for token in chunk.token_ids) == first[0].tokens
    assert (chunks[-1].cached_tokens, engine.stats.swapped_in) == (176, 11)


def test_a_full_tier_keeps_the_pages_that_are_being_fetched(tiny):
    engine = tiered(tiny, 12, mode="disabled")
    pool = engine.pool
    request = ask(LOOP + ".", max_tokens=1)
    run(engine, [request])
    for page in [pool.take() for _ in range(pool.pages)]:
        pool.release(pool.cache_page(page, PageKey(PageKind.TARGET, bytes([page]))))
    assert stream(engine, [request])[0][-1].cached_tokens == 192


def test_saving_ahead_stops_with_a_small_tier(tiny):
    engine = tiered(tiny, 8, mode="disabled")
    run(engine, [ask(LOOP, max_tokens=60)])
    for _ in range(5):
        engine.pool.save_ahead(32)
    assert engine.stats.swapped_out == 1


@pytest.mark.parametrize(("kind", "pages"), [("int8", 51), ("fp8", 51), ("fp4", 113)])
def test_a_smaller_format_holds_more_and_rounds_each_page_once(tiny, kind, pages):
    engine = tiered(tiny, 16, host_offload_dtype=KvDtype(kind), mode="disabled")
    runner = engine.runner
    rounded = HeadFormat(KvDtype(kind), torch.float32, 16)

    def first_page():
        sequence = submit(engine, ask(LOOP), "a")
        engine.step()
        values = runner._kernels.read_page(runner._cache, sequence.kv.pages[0]).clone()
        engine.abort("a")
        push_out(engine)
        return values

    exact = first_page()
    once = first_page()
    twice = first_page()
    assert torch.equal(once, rounded.unpack(rounded.pack(exact))) and not torch.equal(once, exact)
    assert torch.equal(twice, once)
    assert engine.stats.host_pages == pages


def test_a_request_that_leaves_while_swapped_out_leaves_nothing(tiny):
    engine = tiered(tiny, 64, prefix_caching=False, mode="disabled")
    sequences = [submit(engine, request, str(index)) for index, request in enumerate(REQUESTS)]
    while not engine.stats.host_used:
        engine.step()
    for sequence in sequences:
        engine.abort(sequence.id)
    assert (engine.pool.free, engine.pool.cached, engine.stats.host_used) == (16, 0, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host_offload": "1Ki"}, "1Ki cannot hold one page of 8Ki"),
        ({"host_offload": "900Ti"}, "too little memory.*a host tier of"),
        ({"host_offload": "lots"}, "--host-offload: "),
        ({"host_offload": "1Mi", "host_offload_dtype": "int8", "kv_dtype": "fp4"}, "give it a smaller format"),
        ({"host_offload_dtype": "int8"}, "needs --host-offload"),
    ],
)
def test_a_tier_that_cannot_work_is_refused(tiny, settings, message):
    with pytest.raises(StartupError, match=message):
        build(tiny.target, **settings)
