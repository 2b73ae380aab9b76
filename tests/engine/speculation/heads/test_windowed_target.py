"""A head's hidden states stay in the target's pages, while its layers with a sliding window give theirs back."""

import copy
from types import SimpleNamespace

import pytest

from specfleet_engine.kernels.kv_layout import NO_PAGE
from tests.engine.speculation.heads.support import check_predictions, serve, unseen, watch_predictions
from tests.support.engine import PLAIN, choices, fixed, run, solo
from tests.support.head_training import LAYERS, Teacher
from tests.support.kv import poison_free_pages
from tests.support.tiny_models import MISTRAL, QWEN2, save_model, window


@pytest.mark.parametrize("family", [MISTRAL | {"sliding_window": 8}, QWEN2 | window(8, 2)], ids=["all", "some"])
def test_a_head_catches_up_from_the_first_token_after_the_window_has_slid(trained, tmp_path, family):
    target = save_model(tmp_path, **family | {"num_hidden_layers": LAYERS})
    teacher = Teacher(target)
    head = copy.copy(trained.heads["eagle"])
    head.table = teacher.table
    engine = poison_free_pages(serve(SimpleNamespace(target=target), trained.folders["eagle"]))
    requests = choices(unseen(1, length=70, max_tokens=12)[0], 2)
    expected = solo(engine, requests, PLAIN)
    seen = watch_predictions(engine)
    slid = []

    def note_tables():
        slid.extend(NO_PAGE in sequence.kv.pages for sequence in engine.scheduler.running)

    assert run(engine, requests, fixed(2), note_tables) == expected
    assert all(slid)
    check_predictions(teacher, head, seen)
