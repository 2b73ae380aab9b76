"""Describes a KV cache to C."""

import ctypes
import weakref
from ctypes import c_int64, c_void_p

from specfleet_engine.kernels.cpu.library import FORMATS, KV_FORMATS
from specfleet_engine.kernels.interface import KvCache
from specfleet_engine.util.c_structs import typed


class LayerCache(ctypes.Structure):
    """One layer's part of a `KvCache`. It mirrors csrc/layer_cache.h."""

    _fields_ = (
        *typed(c_void_p, "memory rope"),
        *typed(c_int64, "page_bytes page_tokens heads kv_heads head_dim head_bytes format rotary_dim rope_stride"),
        *typed(c_int64, "window groups group"),
    )


_layer_caches: "weakref.WeakKeyDictionary[KvCache, ctypes.Array[LayerCache]]" = weakref.WeakKeyDictionary()


def layer_caches(cache: KvCache) -> "ctypes.Array[LayerCache]":
    """Returns the C description of each layer of a cache. The array lives as long as the cache."""
    if cache not in _layer_caches:
        assert cache.kv_bytes <= cache.memory.shape[1]  # C checks no bounds
        layers = (LayerCache * cache.layers)()
        for layer, head in enumerate(cache.formats):
            window, rope_table = cache.attention_of(layer)
            group, index = cache.layout.place(layer)
            layers[layer] = LayerCache(
                memory=cache.memory.data_ptr() + cache.page_tokens * cache.groups[group].offsets[index],
                rope=cache.rope[0, rope_table].data_ptr(),
                page_bytes=cache.memory.stride(0),
                page_tokens=cache.page_tokens,
                heads=cache.heads,
                kv_heads=cache.kv_heads,
                head_dim=cache.head_dim,
                head_bytes=head.size_bytes,
                format=KV_FORMATS.get(head.kind, FORMATS[cache.dtype]),
                rotary_dim=cache.rotary_dim,
                rope_stride=cache.rope.stride(0),
                window=window or 0,
                groups=len(cache.groups),
                group=group,
            )
        _layer_caches[cache] = layers
    return _layer_caches[cache]
