"""The formats of kernels/kv_formats.py, as Triton functions.

A small float's bits, shifted into a float16, give the same number divided by a power of two. So no GPU needs FP8
instructions.
"""

import triton
import triton.language as tl


@triton.jit
def _to_code(x: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    """Encodes float32 as a float of `BITS` bits.

    Adding a power of two whose last bit is worth one level rounds to the nearest level, with ties to even.
    """
    size = tl.abs(x)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 128 - BIAS)
    carry = ((exponent + 23 - MANTISSA) << 23).to(tl.float32, bitcast=True)
    bits = (((size + carry) - carry) / (1 << (15 - BIAS))).to(tl.float16).to(tl.int16, bitcast=True)
    return ((bits >> (10 - MANTISSA)) | tl.where(x < 0, 1 << (BITS - 1), 0)).to(tl.uint8)


@triton.jit
def _from_code(code: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    """Decodes a float of `BITS` bits to float16."""
    wide = code.to(tl.uint16)
    bits = (wide & ((1 << (BITS - 1)) - 1)) << (10 - MANTISSA) | (wide >> (BITS - 1)) << 15
    return bits.to(tl.float16, bitcast=True) * tl.full((), 1 << (15 - BIAS), tl.float16)


@triton.jit
def from_e4m3(code: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    return code.to(tl.float8e4nv, bitcast=True).to(tl.float16) if HAS_FP8 else _from_code(code, 8, 3, 7)


@triton.jit
def padded_range(SIZE: tl.constexpr, PADDED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the indexes below `PADDED`, a power of two, and a mask of those below `SIZE`."""
    index = tl.arange(0, PADDED)
    return index, (index < SIZE) | (SIZE == PADDED)  # the second term lets the compiler drop a mask that is all true


@triton.jit
def write_head(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    KIND: tl.constexpr,
    DIM: tl.constexpr,
    GROUPS: tl.constexpr,
    MAX_VALUE: tl.constexpr,
) -> None:
    """Quantises and stores one head. `x` is [padded head_dim] of float32."""
    PADDED: tl.constexpr = x.shape[0]
    PER_ELEMENT: tl.constexpr = 2 if KIND == "fp4" else 1
    column, in_head = padded_range(DIM // PER_ELEMENT, PADDED // PER_ELEMENT)
    if KIND == "auto":
        tl.store(data + column, x, in_head)
    else:
        GROUP: tl.constexpr = DIM // GROUPS
        grouped = tl.reshape(x, (PADDED // GROUP, GROUP))
        exact_scale = tl.div_rn(tl.max(tl.abs(grouped), 1), MAX_VALUE)
        if KIND == "fp4":
            stored = _to_code(tl.clamp(exact_scale, 2.0**-9, 448.0), 8, 3, 7)
            scale = _from_code(stored, 8, 3, 7).to(tl.float32)
        else:
            stored = tl.clamp(exact_scale, 2.0**-24, 2.0**15 / MAX_VALUE).to(tl.float16).to(tl.float32)
            scale = stored
        group, group_in_head = padded_range(GROUPS, PADDED // GROUP)
        tl.store(scales + group, stored, group_in_head)
        scaled = tl.reshape(tl.clamp(tl.div_rn(grouped, scale[:, None]), -MAX_VALUE, MAX_VALUE), (PADDED,))
        if KIND == "fp4":
            low, high = tl.split(tl.reshape(_to_code(scaled, 4, 1, 1), (PADDED // 2, 2)))
            tl.store(data + column, low | high << 4, in_head)
        elif KIND == "fp8":
            tl.store(data + column, _to_code(scaled, 8, 3, 7), in_head)
        else:
            tl.store(data + column, (scaled + 1.5 * 2.0**23).to(tl.int32, bitcast=True).to(tl.int8), in_head)


@triton.jit
def read_heads(
    data: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,
    KIND: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    GROUPS: tl.constexpr,
    HAS_FP8: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Loads and dequantises [keys, PADDED], given pointers for each key. Padding and dead keys read as zeros."""
    KEYS: tl.constexpr = live.shape[0]
    PER_ELEMENT: tl.constexpr = 2 if KIND == "fp4" else 1
    column, in_head = padded_range(DIM // PER_ELEMENT, PADDED // PER_ELEMENT)
    x = tl.load(data[:, None] + column, live[:, None] & in_head, 0)
    if KIND != "auto":
        GROUP: tl.constexpr = DIM // GROUPS
        group, group_in_head = padded_range(GROUPS, PADDED // GROUP)
        scale = tl.load(scales[:, None] + group, live[:, None] & group_in_head, 0)
        if KIND == "fp4":
            x = tl.interleave(_from_code(x & 15, 4, 1, 1), _from_code(x >> 4, 4, 1, 1))
            scale = from_e4m3(scale, HAS_FP8)
        elif KIND == "fp8":
            x = from_e4m3(x, HAS_FP8)
        else:
            x = _int8_to_float16(x)
        scale = tl.broadcast_to(scale.to(DTYPE)[:, :, None], (KEYS, PADDED // GROUP, GROUP))
        x = x.to(DTYPE) * tl.reshape(scale, (KEYS, PADDED))
    return x


@triton.jit
def _int8_to_float16(x: tl.tensor) -> tl.tensor:
    """Converts with bit operations, since the conversion instruction is too slow to keep up with memory."""
    biased = x.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480  # 1024 + 128 + x
    return biased.to(tl.float16, bitcast=True) - tl.full((), 1152, tl.float16)
