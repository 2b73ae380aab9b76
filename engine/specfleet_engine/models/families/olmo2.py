"""OLMo 2: Llama with its norms after attention and the MLP, and one norm each over all queries and over all keys."""

import torch

from specfleet_engine.models.families.base import Family
from specfleet_engine.models.layers import Layer, LayerLoader, Norms


class _Loader(LayerLoader):
    def layer(self, index: int) -> Layer:
        attention = f"model.layers.{index}.self_attn"
        queries, keys, _ = self.projections.qkv(attention)
        query_norm = self.shard_of(f"{attention}.q_norm.weight", queries)
        key_norm = self.shard_of(f"{attention}.k_norm.weight", keys)
        return super().layer(index)._replace(qk_norm=torch.cat([query_norm, key_norm]))

    def attention_norms(self, layer: str) -> Norms:
        return Norms(before=None, after=self.norm(f"{layer}.post_attention_layernorm", self._full.hidden))

    def mlp_norms(self, layer: str) -> Norms:
        return Norms(before=None, after=self.norm(f"{layer}.post_feedforward_layernorm", self._full.hidden))


OLMO2 = Family(model_type="olmo2", loader_class=_Loader)
