from types import SimpleNamespace

import pytest
import torch

from tests.support.engine import build
from tests.support.head_training import DFlash, Eagle, Medusa, Teacher, save_target, train
from tests.support.tiny_models import VOCAB


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("heads")
    teacher = Teacher(target := save_target(root / "target"))
    states = teacher.states(ids := teacher.texts(256, seed=0))
    known = torch.tensor([token for token in range(VOCAB) if token % 16 != 5])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        heads = {"medusa": Medusa(), "eagle": Eagle(teacher.table, known)}
        heads["dflash"] = DFlash(teacher, known, block_size=4, windows=[None])
        folders = {kind: train(head, states, ids, 120).save(root / kind) for kind, head in heads.items()}
    plain = build(target, kv_size="8Mi", max_tokens=64)
    return SimpleNamespace(target=target, teacher=teacher, heads=heads, folders=folders, known=known, plain=plain)


@pytest.fixture
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture(params=["medusa", "eagle", "dflash"])
def kind(request):
    return request.param
