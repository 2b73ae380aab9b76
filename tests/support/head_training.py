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
MASK_TOKEN = 1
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


def norm(size=HIDDEN):
    layer = nn.RMSNorm(size, eps=1e-5)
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


class Layer(nn.Module):
    """The weights of a Llama layer, or of a Qwen3 layer with `qk_norm`, and the parts that both heads run alike."""

    def __init__(self, inputs=HIDDEN, qk_norm=False, bias=False):
        super().__init__()
        widths = {"q": HEADS * HEAD_DIM, "k": KV_HEADS * HEAD_DIM, "v": KV_HEADS * HEAD_DIM}
        self.self_attn = nn.ModuleDict({f"{x}_proj": nn.Linear(inputs, widths[x], bias) for x in "qkv"})
        self.self_attn["o_proj"] = nn.Linear(HEADS * HEAD_DIM, HIDDEN, bias)
        self.self_attn.update({f"{x}_norm": norm(HEAD_DIM) if qk_norm else nn.Identity() for x in "qk"})
        self.mlp = nn.ModuleDict(
            {"gate_proj": linear(HIDDEN, 128), "up_proj": linear(HIDDEN, 128), "down_proj": linear(128, HIDDEN)}
        )
        self.input_layernorm = norm()
        self.post_attention_layernorm = norm()

    def heads(self, name, x, positions):
        """The queries, keys or values of [batch, tokens, inputs], as [batch, heads, tokens, HEAD_DIM]."""
        heads = self.self_attn[f"{name}_proj"](x).unflatten(2, (-1, HEAD_DIM)).transpose(1, 2)
        return heads if name == "v" else rotate(self.self_attn[f"{name}_norm"](heads), positions)

    def finish(self, residual, queries, keys, values, visible):
        keys = torch.cat(keys, dim=2)
        values = torch.cat(values, dim=2)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        x = residual + self.self_attn.o_proj(mixed.transpose(1, 2).flatten(2))
        inner = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(functional.silu(self.mlp.gate_proj(inner)) * self.mlp.up_proj(inner))


class Eagle(nn.Module):
    def __init__(
        self,
        table,
        known,
        taps=TAPS,
        *,
        normed_residual=False,
        fc_norm=False,
        norm_before_fc=False,
        norm_output=False,
        windows=(None,),
        **layer_options,
    ):
        """`known` is the target's id for each token of its own vocabulary. It has a layer for each of `windows`."""
        super().__init__()
        self.table = table
        self.known = known
        self.taps = taps
        self.normed_residual = normed_residual
        self.norm_output = norm_output
        self.windows = windows
        self.fc_norm = nn.ModuleList(norm() if fc_norm else nn.Identity() for _ in taps)
        self.input_norm = norm(len(taps) * HIDDEN) if norm_before_fc else nn.Identity()
        self.fc = linear(len(taps) * HIDDEN, HIDDEN)
        self.norm = norm()
        self.lm_head = linear(HIDDEN, len(known))
        self.midlayer = Layer(2 * HIDDEN, **layer_options)
        self.midlayer.hidden_norm = norm()
        self.layers = nn.ModuleDict({str(index): Layer(**layer_options) for index in range(1, len(windows))})

    def forward(self, states, ids, levels=3):
        """For each level `i`: at position `p`, the logits of the token at `p + i + 2`, given the tokens before it.

        A drafted token sees the known positions up to `p`, and the drafted tokens on its own way from there.
        """
        tapped = [fc_norm(states[tap]) for tap, fc_norm in zip(self.taps, self.fc_norm, strict=True)]
        x = self.fc(self.input_norm(torch.cat(tapped, dim=2)))
        layers = [self.midlayer, *self.layers.values()]
        keys = {layer: [] for layer in layers}
        values = {layer: [] for layer in layers}
        count = ids.shape[1]
        for level in range(levels):
            positions = torch.arange(count) + level
            key_positions = torch.cat([torch.arange(count) + earlier for earlier in range(level + 1)])
            visible = torch.cat([torch.ones(count, count).tril(), *[torch.eye(count)] * level], dim=1).bool()
            for layer, window in zip(layers, self.windows, strict=True):
                if layer is self.midlayer:
                    normed = layer.hidden_norm(x)
                    inputs = torch.cat([layer.input_layernorm(self.table[ids.roll(-1 - level, dims=1)]), normed], dim=2)
                    x = normed if self.normed_residual else x
                else:
                    inputs = layer.input_layernorm(x)
                keys[layer].append(layer.heads("k", inputs, positions))
                values[layer].append(layer.heads("v", inputs, positions))
                near = positions[:, None] - key_positions < (window or torch.inf)
                x = layer.finish(x, layer.heads("q", inputs, positions), keys[layer], values[layer], visible & near)
            yield spread(self.lm_head(self.norm(x)), self.known)
            x = self.norm(x) if self.norm_output else x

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


class DFlash(nn.Module):
    def __init__(
        self,
        teacher,
        known=None,
        taps=TAPS,
        *,
        block_size=5,
        causal=False,
        from_anchor=False,
        windows=(None, None),
        bias=False,
    ):
        """With `known`, as for `Eagle`, it has its own matrix for logits. It has a layer for each of `windows`."""
        super().__init__()
        self.table = teacher.table
        self.target_head = teacher.model.lm_head.weight.data
        self.known = known
        self.taps = taps
        self.block_size = block_size
        self.causal = causal
        self.from_anchor = from_anchor
        self.bias = bias
        self.windows = windows
        self.fc = linear(len(taps) * HIDDEN, HIDDEN)
        self.hidden_norm = norm()
        self.layers = nn.ModuleList(Layer(qk_norm=True, bias=bias) for _ in windows)
        for layer in self.layers:  # Otherwise the logits would hardly depend on what a token attends to.
            layer.self_attn.o_proj.weight.data *= 8
        self.norm = norm()
        if known is None:  # The target's logits are so far apart that one token would take all the probability.
            self.norm.weight.data /= 8
        self.lm_head = None if known is None else linear(HIDDEN, len(known))

    def forward(self, states, ids):
        """For each level `i`: at position `p`, the logits of the token at `p + i + 2`, given the tokens up to `p + 1`.

        Each position has a block: the token at `p + 1`, and then masks. It sees the target's states up to `p`.
        """
        context = self.hidden_norm(self.fc(torch.cat([states[tap] for tap in self.taps], dim=2)))
        count = ids.shape[1]
        blocks = functional.pad(ids.roll(-1, dims=1)[..., None], (0, self.block_size - 1), value=MASK_TOKEN)
        x = self.table[blocks.flatten(1)]  # [batch, count * block_size, HIDDEN]
        context_positions = torch.arange(count)
        block_of = context_positions.repeat_interleave(self.block_size)
        positions = block_of + 1 + torch.arange(self.block_size).repeat(count)
        visible = torch.cat([context_positions <= block_of[:, None], block_of == block_of[:, None]], dim=1)
        distances = positions[:, None] - torch.cat([context_positions, positions])
        if self.causal:
            visible &= distances >= 0
        for layer, window in zip(self.layers, self.windows, strict=True):
            inputs = layer.input_layernorm(x)
            keys = [layer.heads("k", context, context_positions), layer.heads("k", inputs, positions)]
            values = [layer.heads("v", context, context_positions), layer.heads("v", inputs, positions)]
            near = distances < (window or torch.inf)
            x = layer.finish(x, layer.heads("q", inputs, positions), keys, values, visible & near)
        for y in self.norm(x).unflatten(1, (count, -1)).unbind(2)[0 if self.from_anchor else 1 :]:
            yield spread(self.lm_head(y), self.known) if self.lm_head else y @ self.target_head.T

    def tensors(self):
        return self.state_dict() | ({"d2t": self.known - torch.arange(len(self.known))} if self.lm_head else {})

    def layer_config(self):
        types = ["sliding_attention" if window else "full_attention" for window in self.windows]
        layers = {"num_hidden_layers": len(types), "layer_types": types, "attention_bias": self.bias}
        window = {"sliding_window": max(window or 0 for window in self.windows) or None}
        return EAGLE_LAYER | {"model_type": "qwen3", "head_dim": HEAD_DIM} | layers | window

    def save(self, folder, **more):
        """In z-lab's layout, with `more` in its dflash_config."""
        own = {"mask_token_id": MASK_TOKEN, "target_layer_ids": [tap - 1 for tap in self.taps]}
        config = {"architectures": ["DFlashDraftModel"], "block_size": self.block_size, "dflash_config": own | more}
        if self.lm_head:
            config["draft_vocab_size"] = len(self.known)
        return save_head(folder, self.layer_config() | config, self.tensors())


def rotate(x, positions):
    angles = torch.outer(positions, 500.0 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM))
    return x * angles.cos().repeat(1, 2) + torch.cat([-x[..., 8:], x[..., :8]], dim=3) * angles.sin().repeat(1, 2)


def spread(logits, known):
    """Moves logits over a head's own vocabulary to the target's ids."""
    return torch.full((*logits.shape[:2], VOCAB), -1e4).index_copy(2, known, logits)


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
