"""An engine tells gateways of a prefix only while a request could start from it."""

import pytest

from specfleet_engine.kv import prefix
from specfleet_engine.server.prefix_index import PrefixIndex
from specfleet_gateway.util.prefix_hash import TOKEN_BYTES, hash_request
from tests.support.engine import PLAIN, ask, build, submit
from tests.support.kernels import some_tokens
from tests.support.tiny_models import GEMMA3, MISTRAL, save_model

SYSTEM = tuple(some_tokens(310))


@pytest.mark.parametrize("family", [GEMMA3, MISTRAL], ids=["some layers", "every layer"])
def test_a_prefix_is_reported_only_while_its_window_is_cached(tmp_path, family):
    engine = build(save_model(tmp_path, **family), kv_size="2Mi", max_model_len=512, max_tokens=32)
    engine.set_policy(PLAIN)
    pool = engine.pool
    index = PrefixIndex(pool.__contains__)

    def reported_tokens(prompt):
        index.prune(100)
        with index.subscribe() as subscription:
            held = subscription.take()
        digests = hash_request(ask(prompt)).digests
        return max((size for size, digest in digests.items() if digest in held), default=0) // TOKEN_BYTES

    def cached_tokens(prompt):
        return prefix.find(engine.prepare(ask(prompt)).kv, list(prompt)).computed

    request = ask(SYSTEM, max_tokens=100)
    sequence = submit(engine, request, "running")
    while not sequence.output_tokens:
        engine.step()
    index.add(hash_request(request), sequence)
    early_fork = (*SYSTEM[:170], 1)
    assert reported_tokens(early_fork) == cached_tokens(early_fork) == 160

    while sequence.output_tokens < 90:
        engine.step()
    while pool._evictable or pool._empty:  # Other requests take all but the bookmarked pages.
        pool.take()
    assert reported_tokens(early_fork) == 0
    assert (reported_tokens((*SYSTEM, 1)), cached_tokens((*SYSTEM, 1))) == (288, 304)

    while pool.free:
        pool.take()
    assert reported_tokens((*SYSTEM, 1)) == cached_tokens((*SYSTEM, 1)) == 0
