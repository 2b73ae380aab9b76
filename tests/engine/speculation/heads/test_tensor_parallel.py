"""A head runs on the leader of a sharded target, and drafts as it does for a whole one."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from specfleet_api.settings import EngineSettings
from specfleet_engine.executor.cost_model import CostCurve
from specfleet_engine.loader.head_source import open_head
from specfleet_engine.models.hf_config import read_config
from tests.engine.kernels.cuda.support import DEVICE, ON_GPU
from tests.engine.speculation.heads.support import check_head, check_predictions, serve, unseen, watch_predictions
from tests.support.engine import adaptive, fixed, run
from tests.support.head_training import HIDDEN, DFlash, Medusa, save_head
from tests.support.kernels import full_only
from tests.support.tiny_models import VOCAB

pytestmark = pytest.mark.usefixtures("seeded")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "ranks", "backend"),
    [
        full_only("eagle", 2, "cpu"),
        full_only("medusa", 2, "cpu"),
        full_only("dflash", 2, "cpu"),
        full_only("dflash", 4, "reference"),
    ],
)
def test_a_trained_head_gives_one_ranks_tokens_through_preemption_and_offload(trained, kind, ranks, backend):
    sizes = {"kv_size": "170Ki", "max_model_len": 64, "host_offload": "1Mi"}
    engine = serve(trained, trained.folders[kind], tensor_parallel=ranks, backend=backend, **sizes)
    seen = watch_predictions(engine)
    requests = unseen(4, max_tokens=50)
    for policy in (fixed(3), adaptive(3)):
        assert run(engine, requests, policy) == run(trained.plain, requests)
    assert engine.stats.preemptions and engine.stats.swapped_in
    assert engine.stats.hits > 0.3 * engine.stats.trials
    check_predictions(trained.teacher, trained.heads[kind], seen)


@pytest.mark.slow
def test_dflash_gets_the_whole_of_the_targets_matrix_for_logits(trained, tmp_path):
    head = DFlash(trained.teacher, windows=[None] * 8)  # Its KV, and not the shard's, then sets the size of a page.
    check_head(trained, head, head.save(tmp_path), requests=unseen(2, length=30), tensor_parallel=2)


@pytest.mark.full
def test_medusa_gets_the_whole_of_the_targets_matrix_for_logits(trained, tmp_path):
    head = Medusa(blocks=1)
    for _, output in head:
        output.weight = trained.teacher.model.lm_head.weight
    tensors = {name: tensor for name, tensor in head.state_dict().items() if "linear" in name}
    check_head(trained, head, save_head(tmp_path, {"medusa_num_heads": 3}, tensors), tensor_parallel=2)


@pytest.mark.full
@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_cuda_back_end_taps_the_sums_of_the_ranks(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(CostCurve, "timed", lambda *_, **__: CostCurve([1, 2], [1, 1]))
    head = DFlash(trained.teacher)
    on_cuda = {"backend": "cuda", "device": DEVICE.type, "max_tokens": 16, "tensor_parallel": 2}
    check_head(trained, head, head.save(tmp_path), k=2, requests=unseen(1, max_tokens=5), **on_cuda)


def test_only_the_leader_plans_memory_for_the_head_and_its_copy_of_that_matrix(trained, tmp_path):
    draft = DFlash(trained.teacher)
    folder = Path(draft.save(tmp_path))
    target = read_config(Path(trained.target))
    alone = open_head(folder, "dflash", target, EngineSettings(trained.target))
    leader = open_head(folder, "dflash", target, EngineSettings(trained.target, tensor_parallel=2))
    own_bytes = sum(tensor.nbytes for tensor in draft.tensors().values() if tensor.dim() == 2)
    assert alone.weight_bytes(torch.float32) == own_bytes
    assert leader.weight_bytes(torch.float32) == own_bytes + 4 * VOCAB * HIDDEN
    (folder / "model.safetensors").unlink()
    assert replace(leader, is_local=False).weight_bytes(torch.float32) == 0
