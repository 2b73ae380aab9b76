"""Every back end against transformers, and the C builds against the reference."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from specfleet_api.settings import KvDtype
from specfleet_engine.checkpoint.hub import fetch
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, ForwardBatch, SamplingMetadata
from specfleet_engine.kernels.sampling import noise_key
from tests.support.engine import oracle_logits
from tests.support.kernels import (
    BACKENDS,
    BUILDS,
    SHAPES,
    Rig,
    error,
    full_only,
    kernels_for,
    path_to,
    random_tree,
    sample,
    some_tokens,
)
from tests.support.tiny_models import save_model

CHAT = [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198] * 4


@pytest.fixture(scope="module", params=SHAPES)
def shaped(request, tmp_path_factory):
    shape = SHAPES[request.param]
    return save_model(tmp_path_factory.mktemp("shape"), initializer_range=shape.get("hidden_size", 64) ** -0.5, **shape)


def test_the_c_library_is_built():
    assert "portable" in BUILDS


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "int8", "tolerance"),
    [
        (torch.float32, False, 1e-5),
        (torch.bfloat16, False, 0.03),
        (torch.float16, False, 0.004),
        (torch.float32, True, 0.05),
    ],
)
def test_logits_match_transformers_in_ragged_chunks(shaped, backend, dtype, int8, tolerance):
    rig = Rig(shaped, backend, dtype, int8)
    first = some_tokens(150)
    second = some_tokens(21, seed=1)
    early = rig.logits(rig.line(first[:113]), rig.line(second[:20], pages=rig.other_pages))
    late = rig.logits(rig.line(second[20:], 20, rig.other_pages), rig.line(first[113:], 113))
    assert error(torch.cat([early[:113], late[1:]]), oracle_logits(shaped, first)) < tolerance
    assert error(torch.cat([early[113:], late[:1]]), oracle_logits(shaped, second)) < tolerance


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("nodes", [7, MAX_TREE_NODES])
def test_a_tree_node_sees_only_its_own_path_and_can_be_kept(tiny, backend, nodes):
    rig = Rig(tiny.target, backend)
    prompt = some_tokens(30)
    tree = random_tree(prompt[-1], nodes)
    rig.logits(rig.line(prompt[:-1]))
    logits = rig.logits(rig.fork(tree, 29))
    for node in range(nodes + 1):
        tokens = prompt[:-1] + [tree.tokens[step] for step in path_to(tree, node)]
        assert error(logits[node], oracle_logits(tiny.target, tokens)[-1]) < 1e-4

    moves = [(29 + node, 29 + depth) for depth, node in enumerate(path_to(tree, nodes)) if node != depth]
    rig.kernels.move(rig.cache, rig.pages, moves)
    assert error(rig.logits(rig.line([5], len(tokens)))[0], oracle_logits(tiny.target, [*tokens, 5])[-1]) < 1e-4


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(
    ("dtype", "kind"),
    [(torch.float32, KvDtype.AUTO), (torch.float16, KvDtype.AUTO), *((torch.bfloat16, kind) for kind in KvDtype)],
)
def test_cpu_logits_do_not_depend_on_batch_chunking_or_tree_by_a_single_bit(shaped, build, dtype, kind):
    rig = Rig(shaped, build, dtype, kind=kind)
    prompt = some_tokens(45)
    tree = random_tree(prompt[-1], 30)
    path = path_to(tree, 30)
    rig.logits(rig.line(prompt[:-1]))
    together = rig.logits(rig.fork(tree, 44), rig.line(some_tokens(100), pages=rig.other_pages))[path]
    tokens = prompt[:-1] + [tree.tokens[node] for node in path]
    one_by_one = torch.cat([rig.logits(rig.line([token], start)) for start, token in enumerate(tokens)])
    assert torch.equal(together, one_by_one[44:])


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("width", [32, 128, 416])
def test_bfloat16_products_hold_for_the_largest_sums_and_for_outliers(tiny, build, width):
    """Each row meets itself and its negative, which fills an integer sum to the brim."""
    rows = torch.randn(16, width, generator=torch.Generator().manual_seed(0))
    rows[0] = 1
    rows[1] = 1.99
    rows[2] = 0
    rows[3] = 1.41
    rows[4:8, 5] *= 1000
    rows[8:12] *= torch.tensor([1e-6, 1e-3, 1e3, 1e6])[:, None]
    table = torch.cat([rows, -rows]).bfloat16()
    rig = Rig(tiny.target, build)
    matrix = rig.kernels.pack(table, int8=False)
    run = rig.kernels.compile(lambda ops: ops.linear(ops.select_logit_rows(ops.embed(table)), matrix), rig.cache, 32)
    exact = table.double() @ table.double().T
    lengths = table.double().norm(dim=1)
    assert ((run(ForwardBatch.of([rig.line([*range(32)])])) - exact).abs() <= 2e-4 * lengths.outer(lengths)).all()


@pytest.mark.parametrize("build", [build for build in BUILDS if build != "avx2"])  # which rounds to fixed point
@pytest.mark.parametrize(("outliers", "compressible"), [(0, True), (60, True), (5000, False)])
def test_every_bfloat16_weight_is_kept_exactly(tiny, build, outliers, compressible):
    """The inputs are the rows of an identity matrix, so the outputs are the weights themselves."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(200, 416, generator=generator)
    weight[7] = 0
    places = torch.randperm(weight.numel(), generator=generator)[:outliers]
    weight.view(-1)[places] *= torch.randint(-60, 60, (outliers,), generator=generator).exp2()
    weight = weight.bfloat16()
    identity = torch.eye(416, dtype=torch.bfloat16)
    rig = Rig(tiny.target, build)
    matrix = rig.kernels.pack(weight, int8=False)
    run = rig.kernels.compile(
        lambda ops: ops.linear(ops.select_logit_rows(ops.embed(identity)), matrix), rig.cache, 416
    )
    assert torch.equal(run(ForwardBatch.of([rig.line([*range(416)])]))[:, :200], weight.T.float())
    bits_per_weight = 8 * matrix.words.nbytes / (matrix.outputs * matrix.inputs)
    assert bits_per_weight == (12 if compressible and build == "avx512_bf16" else 16)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("vocabulary", [250, 5003])
def test_cpu_samples_equal_the_reference_and_never_a_padding_id(build, vocabulary):
    settings = [(0, 1, 0), (1, 1, 0), (0.7, 0.9, 0), (2, 1, 5), (1.3, 0.5, 40), (1, 1e-9, 0), (0.01, 1, -1), (1, 1, 1)]
    sampling_metadata = [SamplingMetadata(*setting, noise_key(seed, 3)) for setting in settings for seed in range(25)]
    logits = 3 * torch.randn(len(sampling_metadata), 5024, generator=torch.Generator().manual_seed(0))
    logits[::2] -= 40
    logits[:, vocabulary:] = 100
    expected = sample(kernels_for("reference"), logits, sampling_metadata, vocabulary, 3)
    for got, wanted in zip(
        sample(kernels_for(build), logits.clone(), sampling_metadata, vocabulary, 3), expected, strict=True
    ):
        possible = sum(probability > 1e-20 for probability in wanted.probabilities)
        assert got.tokens[:possible] == wanted.tokens[:possible]
        assert got.probabilities == pytest.approx(wanted.probabilities, abs=1e-4)
        assert max(got.tokens) < vocabulary


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["reference", BUILDS[-1]])
@pytest.mark.parametrize("size", ["135M", full_only("360M")])
def test_logits_match_transformers_on_smollm2(size, backend):
    model = str(fetch(f"HuggingFaceTB/SmolLM2-{size}-Instruct"))
    rig = Rig(model, backend, page_tokens=16)
    torch.testing.assert_close(rig.logits(rig.line(CHAT)), oracle_logits(model, CHAT), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("build", [*map(full_only, BUILDS[:-1]), BUILDS[-1]])
def test_bfloat16_logits_are_nearer_to_float32_than_those_of_transformers(build):
    model = str(fetch("HuggingFaceTB/SmolLM2-135M-Instruct"))
    rig = Rig(model, build, torch.bfloat16)
    exact = oracle_logits(model, CHAT)
    with torch.no_grad():
        usual = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)(torch.tensor([CHAT])).logits[0]
    assert error(rig.logits(rig.line(CHAT)), exact) < error(usual.float(), exact)


@pytest.mark.parametrize("build", [*BUILDS, "reference"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_one_logit_that_is_nan_or_infinite_leaves_its_row_no_probability(build, bad):
    sampling_metadata = [SamplingMetadata(0, 1, 0, 0), SamplingMetadata(1, 1, 0, 5), SamplingMetadata(1, 0.9, 20, 5)]
    logits = torch.randn(6, 320, generator=torch.Generator().manual_seed(0))
    logits[:3, 77] = bad
    logits[3:, 300] = bad  # past the vocabulary
    rows = sample(kernels_for(build), logits, sampling_metadata * 2, 290, 2)
    assert [row.probabilities[0] > 0 for row in rows] == [False] * 3 + [True] * 3
