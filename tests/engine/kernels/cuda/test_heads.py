"""Trained heads on the cuda back end, against the same heads in plain PyTorch."""

import pytest
import torch

from tests.engine.kernels.cuda.support import DEVICE, ON_GPU
from tests.engine.speculation.heads.support import check_head, serve, train_heads, unseen
from tests.support.engine import adaptive, fixed, forked, run, watch_trees
from tests.support.head_training import DFlash, Eagle
from tests.support.kernels import full_only

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("untimed")]

ON_CUDA = {"backend": "cuda", "device": DEVICE.type}


@pytest.fixture
def trained(tmp_path_factory):
    return train_heads(tmp_path_factory.getbasetemp() / "heads")


@pytest.mark.parametrize("kind", ["medusa", "eagle", *map(full_only, ("dflash", "eagle 3.1", "causal dflash"))])
def test_the_cuda_back_end_gives_the_heads_own_choices(trained, kind, tmp_path):
    teacher = trained.teacher
    norms = {"fc_norm": True, "norm_before_fc": True, "norm_output": True}
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        head, fields = {
            "medusa": (trained.heads["medusa"], {}),
            "eagle": (trained.heads["eagle"], {}),
            "eagle 3.1": (Eagle(teacher.table, trained.known, windows=[3, None], bias=True, **norms), norms | layers),
            "dflash": (DFlash(teacher, block_size=12, bias=True), {}),  # a block of more than one tile
            "causal dflash": (DFlash(teacher, trained.known, windows=[5, 5], causal=True), {}),
        }[kind]
    requests = unseen(3, length=30) if ON_GPU else unseen(1, max_tokens=5)
    seen = check_head(trained, head, head.save(tmp_path, **fields), k=2, requests=requests, max_tokens=16, **ON_CUDA)
    assert any(path for _, path, _ in seen)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["medusa", "eagle", "dflash"])
def test_a_head_in_bfloat16_is_accepted_as_often_as_on_the_reference_in_float32(trained, kind):
    ours = serve(trained, trained.folders[kind], dtype="bfloat16", draft_quantization="int8", **ON_CUDA)
    reference = serve(trained, trained.folders[kind], backend="reference")
    rates = []
    for engine in (ours, reference):
        run(engine, unseen(32), fixed(3))
        rates.append(engine.stats.hits / engine.stats.trials)
    assert rates[0] == pytest.approx(rates[1], abs=0.06) and rates[1] > 0.3
    trees = watch_trees(ours)
    run(ours, unseen(2, length=5), adaptive(3, lookup=False))
    assert any(map(forked, trees)) and ours.pool.free == ours.pool.pages
