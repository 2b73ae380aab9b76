"""Quantised weights, split between two ranks over gloo."""

import pytest

from tests.support.checkpoints import checkpoint
from tests.support.costs import assume_costs
from tests.support.engine import PLAIN, ask, build, fixed, oracle_greedy, run
from tests.support.gguf import convert

pytestmark = pytest.mark.slow

PROMPT = (7, 8, 9)
SMALL = {"kv_size": "2Mi", "max_tokens": 32}


@pytest.mark.full
def test_a_checkpoint_is_split_through_its_groups(tmp_path_factory):
    """A rank has half of each group of the attention's output, and the second rank's MLP is padded."""
    target, plain = checkpoint(tmp_path_factory.mktemp("target"), "awq")
    draft, _ = checkpoint(tmp_path_factory.mktemp("draft"), "nf4-double")
    engine = assume_costs(build(target, draft, tensor_parallel=2, backend="reference", **SMALL))
    assert run(engine, [ask(PROMPT, max_tokens=16)], fixed(3))[0].tokens == oracle_greedy(plain, PROMPT, 16)


def test_a_target_rounded_at_load_with_a_sharded_gguf_draft(tiny, tmp_path):
    draft, _ = convert(tiny.target, tmp_path / "draft.gguf", "Q4_0", {"token_embd": "F32", "output": "F32"})
    requests = [ask(PROMPT, max_tokens=24)]
    options = SMALL | {"quantization": "int4", "backend": "cpu"}
    expected = run(build(tiny.target, **options), requests, PLAIN)
    engine = assume_costs(build(tiny.target, draft, tensor_parallel=2, **options))
    assert run(engine, requests, fixed(3)) == expected
    assert engine.stats.hits > 0.5 * engine.stats.trials > 0
