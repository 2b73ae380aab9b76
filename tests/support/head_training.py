"""Trains tiny heads, in plain PyTorch on transformers' hidden states. Nothing here uses the engine's code."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM

from tests.support.tiny_models import VOCAB, save_model

HIDDEN = 64
LAYERS = 8
HEADS = 4
KV_HEADS = 2
HEAD_DIM = 16
TAPS = (2, 4, 5)
"""The second layer from the start, the middle one and the third from the end."""
PROMPT_TOKENS = 4
TEXT_TOKENS = 24


def save_target(folder):
    """Each token favours one successor, and the layers often overrule that. Random weights alone would mostly repeat a
    token, which a head that is out by one position would guess too.
    """
    path = Path(save_model(folder, num_hidden_layers=LAYERS, initializer_range=0.085), "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    table = tensors["model.embed_tokens.weight"].mul_(8)
    tensors["lm_head.weight"] = table.roll(37, dims=0)
    save_file(tensors, path)
    return str(folder)


class Teacher:
    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        self.table = self.model.get_input_embeddings().weight.data

    def texts(self, count, seed):
        """Greedy replies to random prompts."""
        ids = torch.randint(2, VOCAB, (count, PROMPT_TOKENS), generator=torch.Generator().manual_seed(seed))
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None}
        return self.model.generate(ids, max_length=TEXT_TOKENS, **options).clone()

    def states(self, ids):
        """The input of each layer, and then the output of the final norm."""
        return self.model(ids, output_hidden_states=True).hidden_states


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def norm():
    layer = nn.RMSNorm(HIDDEN, eps=1e-5)
    nn.init.uniform_(layer.weight, 0.5, 1.5)  # so that one norm cannot stand in for another
    return layer


class Medusa(nn.ModuleList):
    def __init__(self, heads=3, blocks=2):
        def block():
            return nn.ModuleDict({"linear": nn.Linear(HIDDEN, HIDDEN)})

        super().__init__(
            nn.ModuleList([*(block() for _ in range(blocks)), linear(HIDDEN, VOCAB)]) for _ in range(heads)
        )

    def forward(self, states, ids):
        """For each head `i`: at position `p`, the logits of the token at `p + i + 2`."""
        for *blocks, output in self:
            x = states[-1]
            for block in blocks:
                x = x + functional.silu(block["linear"](x))
            yield output(x)

    def save(self, folder):
        config = {"medusa_num_heads": len(self), "medusa_num_layers": len(self[0]) - 1}
        return save_head(folder, config, self.state_dict(), "medusa_lm_head.safetensors")


class Eagle(nn.Module):
    def __init__(self, table, known, taps=TAPS, normed_residual=False):
        """`known` is the target's id for each token of its own vocabulary."""
        super().__init__()
        self.table = table
        self.known = known
        self.taps = taps
        self.normed_residual = normed_residual
        self.fc = linear(3 * HIDDEN, HIDDEN)
        self.norm = norm()
        self.lm_head = linear(HIDDEN, len(known))
        attention = {f"{x}_proj": linear(2 * HIDDEN, HEAD_DIM * (HEADS if x == "q" else KV_HEADS)) for x in "qkv"}
        mlp = {"gate_proj": linear(HIDDEN, 128), "up_proj": linear(HIDDEN, 128), "down_proj": linear(128, HIDDEN)}
        self.midlayer = nn.ModuleDict(
            {name: norm() for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")}
            | {"self_attn": nn.ModuleDict(attention | {"o_proj": linear(HIDDEN, HIDDEN)}), "mlp": nn.ModuleDict(mlp)}
        )

    def forward(self, states, ids, levels=3):
        """For each level `i`: at position `p`, the logits of the token at `p + i + 2`, given the tokens before it.

        A drafted token sees the known positions up to `p`, and the drafted tokens on its own way from there.
        """
        x = self.fc(torch.cat([states[tap] for tap in self.taps], dim=2))
        keys = []
        values = []
        layer = self.midlayer
        count = ids.shape[1]
        for level in range(levels):
            tokens = layer.input_layernorm(self.table[ids.roll(-1 - level, dims=1)])
            joined = torch.cat([tokens, normed := layer.hidden_norm(x)], dim=2)
            q, k, v = (layer.self_attn[f"{x}_proj"](joined).unflatten(2, (-1, HEAD_DIM)).transpose(1, 2) for x in "qkv")
            keys.append(rotate(k, level))
            values.append(v)
            visible = torch.cat([torch.ones(count, count).tril(), *[torch.eye(count)] * level], dim=1).bool()
            mixed = functional.scaled_dot_product_attention(
                rotate(q, level), torch.cat(keys, dim=2), torch.cat(values, dim=2), visible, enable_gqa=True
            )
            x = (normed if self.normed_residual else x) + layer.self_attn.o_proj(mixed.transpose(1, 2).flatten(2))
            inner = layer.post_attention_layernorm(x)
            x = x + layer.mlp.down_proj(functional.silu(layer.mlp.gate_proj(inner)) * layer.mlp.up_proj(inner))
            yield torch.full((*ids.shape, VOCAB), -1e4).index_copy(2, self.known, self.lm_head(self.norm(x)))

    def tensors(self):
        t2d = torch.isin(torch.arange(VOCAB), self.known)
        return self.state_dict() | {"d2t": self.known - torch.arange(len(self.known)), "t2d": t2d}

    def save(self, folder, **more):
        config = EAGLE_LAYER | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": len(self.known)}
        return save_head(folder, config | more, self.tensors())


EAGLE_LAYER = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": 16,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
}


def rotate(x, first):
    angles = torch.outer(torch.arange(x.shape[2]) + first, 500.0 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM))
    return x * angles.cos().repeat(1, 2) + torch.cat([-x[..., 8:], x[..., :8]], dim=3) * angles.sin().repeat(1, 2)


def save_head(folder, config, tensors, file="model.safetensors"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, Path(folder, file))
    return str(folder)


def train(head, states, ids, steps):
    optimiser = torch.optim.Adam(head.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.05, steps)
    for _ in range(steps):
        rows = torch.randint(len(ids), (16,))
        loss = 0
        for level, logits in enumerate(head([state[rows] for state in states], ids[rows])):
            guesses = logits[:, PROMPT_TOKENS - 1 : -2 - level]
            right = ids[rows, PROMPT_TOKENS + 1 + level :]
            loss += functional.cross_entropy(guesses.flatten(0, 1), right.flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return head.requires_grad_(False)
