/* Describes one layer of a KV cache. layer_cache.py mirrors it. */
#pragma once
#include <stdint.h>

/* One layer's part of the pool. cache.h has its layout. */
typedef struct {
    char *memory;
    const float *rope; /* [cos, sin][rotary_dim / 2] for each position, `rope_stride` floats apart */
    int64_t page_bytes, page_tokens, heads, kv_heads, head_dim, head_bytes, format, rotary_dim, rope_stride;
    int64_t window; /* the sliding window, a token's own position included, or 0 for none */
    int64_t groups, group; /* its pages are the entries `group`, `group + groups` and so on of a page table */
} LayerCache;
