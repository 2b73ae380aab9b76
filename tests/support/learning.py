"""A target that a tiny draft can learn in seconds, and traffic that checks every reply."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.deployment import ips

PROMPTS = [f"Question {number}" for number in range(40)]
CLAIM = {
    "apiVersion": "v1",
    "kind": "PersistentVolumeClaim",
    "metadata": {"name": "drafts"},
    "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}},
}
LEARNING = {"store": {"claimName": "drafts"}, "roundTokens": 4000}


def create_claim(cluster, namespace):
    cluster.kubectl("-n", namespace, "apply", "-f", "-", input=json.dumps(CLAIM))


def learnable_pair(folder):
    """Writes a costly target whose next letter follows from its last token alone, and a draft that knows nothing."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.support.tiny_models import save_model

    target = save_model(folder / "target", hidden_size=512, intermediate_size=2048, num_hidden_layers=12)
    model = AutoModelForCausalLM.from_pretrained(target)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        for token, index in AutoTokenizer.from_pretrained(target).get_vocab().items():
            if not (token.isascii() and token.isalpha()):
                model.lm_head.weight[index] = 0
    model.save_pretrained(target)
    return target, save_model(folder / "draft", seed=1, hidden_size=128, num_hidden_layers=1, initializer_range=0.02)


@contextmanager
def checked_traffic(chat, clients=2):
    """Streams replies through the gateway. Fails if one fails, or differs from the first to the same prompt."""
    (gateway,) = ips(chat, "gateway")
    prompts = itertools.cycle(PROMPTS)
    first_replies = {}
    stop = threading.Event()

    def send():
        while not stop.is_set():
            prompt = next(prompts)
            chunks = chat.complete(gateway, prompt, max_tokens=40, stream=True)
            assert chunks[-1].choices[0].finish_reason == "length"
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            assert text == first_replies.setdefault(prompt, text)

    with ThreadPoolExecutor(clients) as pool:
        senders = [pool.submit(send) for _ in range(clients)]
        try:
            yield
        finally:
            stop.set()
    for sender in senders:
        sender.result()


def wait_for_learning(chat, timeout=300, **wanted):
    """Waits until `status.learning` has these values."""
    return chat.until(lambda status: wanted.items() <= status.get("learning", {}).items(), timeout)
