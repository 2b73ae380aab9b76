"""What `drive_engine.py` runs, and what transformers says must come of it."""

import json
import string
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property, partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from specfleet_store.tenants import Tenant
from tests.support.head_training import Eagle, Teacher, save_target, train
from tests.support.tiny_models import MISTRAL, VOCAB, save_model

LARGEST_K = 4
LETTERS = "[a-z]{200}"
SHARED_PROMPT = list(range(3, 73))
TEMPERATURE = 0.7
KS = [0] * 7 + [3] * 5 + [0] * 3 + [1] * 3 + [4, 4, 0, 2, 0, 4, 0, 3, 0, 1, 0, 4, 4]
"""Long rests, and then rests of one step, which end while drafts are still in flight."""
SHORT_KS = [0] * 8 + [2, 0, 4, 3, 0, 1, 4] * 3


@dataclass(frozen=True)
class Request:
    step: int
    """The step before which it arrives."""
    prompt: list[int]
    reply_tokens: int
    regex: str | None = None
    """`LETTERS`, or no grammar."""
    sampling: dict = field(default_factory=dict)
    """In place of greedy decoding."""
    tenant: dict = field(default_factory=dict)
    """The headers that name its tenant."""


@dataclass
class Scenario:
    target: str
    speculation: dict
    requests: dict[str, Request]
    ks: list[int]
    """The fixed K of each step. The list repeats."""
    guess: Callable | None = None
    """Gives, by position in a text, the draft that starts there, for as long as it agrees with the text."""
    options: dict = field(default_factory=dict)
    """More arguments for `vllm.LLM`."""

    def write(self, path):
        speculation = self.speculation | {"num_speculative_tokens": LARGEST_K}
        path.write_text(json.dumps(asdict(replace(self, speculation=speculation, guess=None))))
        return path

    @cached_property
    def replies(self):
        """The greedy reply to each request."""
        return {name: _greedy(self.target, request) for name, request in self.requests.items()}

    def text(self, name):
        return self.requests[name].prompt + self.replies[name]


def make(folder):
    """The scenarios by name. Their models go into `folder`."""
    requests = {
        "first": Request(0, [*SHARED_PROMPT, 80], 40),
        "second": Request(1, [*SHARED_PROMPT, 81, 82], 40, sampling={"temperature": 1, "top_k": 1}),
        "grammar": Request(8, [*SHARED_PROMPT, 83], 24, LETTERS),
        "long": Request(13, SHARED_PROMPT + [84] * 40, 24),
        "short": Request(16, [85, 86], 30, sampling={"temperature": 1, "top_p": 0.001}),
    }
    growing = {str(row): Request(row, list(range(10 * row + 3, 10 * row + 25)), 50) for row in range(3)}
    apart = {str(row): Request(2 * row, list(range(80 * row + 3, 80 * row + 73)), 40) for row in range(3)}
    sampled = {
        str(seed): Request(0, [85, 86], 3, sampling={"temperature": TEMPERATURE, "seed": seed}) for seed in range(600)
    }
    target, draft = _save_pair(folder / "full")
    windowed = _save_pair(folder / "windowed", **MISTRAL)
    return {
        "draft": _draft_model(target, draft, requests),
        "preempted": _draft_model(target, draft, growing, num_gpu_blocks_override=7),
        # The blocks that leave one request's window soon belong to another.
        "windowed": _draft_model(*windowed, apart, num_gpu_blocks_override=10, enable_prefix_caching=False),
        "sampled": replace(_draft_model(target, draft, sampled), ks=[1]),
        "tenants": _tenants(target, draft),
        "ngram": _ngram(folder),
        "eagle3": _eagle3(folder),
    }


def _tenants(target, draft):
    """`batch` takes all four places. `peer` needs two of them, and `urgent` a place and five of eight blocks."""
    batch = Tenant("batch", 5).headers()
    peer = Tenant("peer", 5).headers()
    urgent = Tenant("urgent", -1).headers()
    requests = {f"batch{row}": Request(0, list(range(row + 3, row + 38)), 24, tenant=batch) for row in range(5)}
    requests |= {f"peer{row}": Request(3, list(range(row + 50, row + 85)), 20, tenant=peer) for row in range(3)}
    requests["urgent"] = Request(10, list(range(100, 220)), 10, tenant=urgent)
    requests["grammar"] = Request(24, [85, 86], 4, LETTERS, tenant=urgent)
    scenario = _draft_model(target, draft, requests, num_gpu_blocks_override=9, max_num_seqs=4)
    return replace(scenario, ks=[0, 0, 1, 2])


def _save_pair(folder, **config):
    """A target, and a draft that mostly agrees with it. The CPU build needs heads of at least 32."""
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    return save_model(folder / "target", **config), save_model(folder / "draft", noise=0.005, **config)


def _ngram(folder):
    """Weights this small make a target that soon goes round in circles."""
    target, _ = _save_pair(folder / "repetitive", initializer_range=0.02)
    speculation = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    requests = {}
    for row in range(2):
        opening = Request(row, [85 + row], 80)
        requests[str(row)] = Request(row, opening.prompt + _greedy(target, opening), 32)
    return Scenario(target, speculation, requests, SHORT_KS)


def _draft_model(target, draft, requests, **options):
    speculation = {"method": "draft_model", "model": draft}
    return Scenario(target, speculation, requests, KS, guess=partial(_model_guesses, draft), options=options)


def _eagle3(folder):
    target = save_target(folder / "target")
    teacher = Teacher(target)
    texts = teacher.texts(256, seed=0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        head = train(Eagle(teacher.table, torch.arange(1, VOCAB)), teacher.states(texts), texts, 120)
    eagle3 = {"method": "eagle3", "model": head.save(folder / "eagle3", max_position_embeddings=2048)}
    fresh = {str(row): Request(row, text[:4].tolist(), 28) for row, text in enumerate(teacher.texts(4, seed=1))}
    return Scenario(target, eagle3, fresh, SHORT_KS, guess=partial(_head_guesses, teacher, head))


@torch.no_grad()
def second_token_probabilities(folder, prompt):
    model = _load(folder)
    first = (model(torch.tensor([prompt])).logits[0, -1] / TEMPERATURE).softmax(dim=-1)
    logits = model(torch.tensor([[*prompt, token] for token in range(VOCAB)])).logits[:, -1]
    return first @ (logits / TEMPERATURE).softmax(dim=-1)


@torch.no_grad()
def _model_guesses(folder, text):
    after = _load(folder)(torch.tensor([text])).logits[0].argmax(dim=-1).tolist()
    return {start: after[start - 1 :] for start in range(1, len(text))}


@torch.no_grad()
def _head_guesses(teacher, head, text):
    ids = torch.tensor([text])
    levels = [logits[0].argmax(dim=-1).tolist() for logits in head(teacher.states(ids), ids, LARGEST_K)]
    return {start: [level[start - 2] for level in levels] for start in range(2, len(text))}


@cache
def _load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def _greedy(folder, request):
    letters = AutoTokenizer.from_pretrained(folder).encode(string.ascii_lowercase)
    prompt = torch.tensor([request.prompt])
    text = _load(folder).generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=request.reply_tokens,
        do_sample=False,
        eos_token_id=None,
        prefix_allowed_tokens_fn=request.regex and (lambda *_: letters),
    )
    return text[0, len(request.prompt) :].tolist()
