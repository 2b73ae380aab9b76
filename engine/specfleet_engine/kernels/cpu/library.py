"""Loads the C library, and mirrors the constants and structures of its headers."""

import ctypes
import functools
import platform
from ctypes import c_double, c_int64, c_void_p
from enum import IntEnum
from pathlib import Path

import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.util.c_structs import typed

VARIANTS = (
    ("portable", "neon", "neon_bf16")
    if platform.machine() == "aarch64"
    else ("portable", "avx2", "avx512", "avx512_bf16", "amx")
)
"""The builds of the library. Each needs every instruction that the previous one needs. setup.py has their flags."""
EXPERT_ROW_BYTES = 16
"""The size of an `ExpertRow` of csrc/ops.h."""
OUTLIER_BYTES = 8
"""The size of an `Outlier` of csrc/compressed.c."""


class WeightEncoding(IntEnum):
    """The number formats of csrc/vector.h."""

    F32 = 0
    BF16 = 1
    F16 = 2
    I8 = 3
    I16 = 4
    B12 = 5  # bfloat16, compressed to 12 bits without loss
    FP8 = 6
    FP4 = 7
    G8 = 8  # 8-bit codes in groups
    G4 = 9  # 4-bit codes in groups
    T4 = 10  # 4-bit indices into a table, in groups


FORMATS = {
    torch.float32: WeightEncoding.F32,
    torch.bfloat16: WeightEncoding.BF16,
    torch.float16: WeightEncoding.F16,
    torch.int8: WeightEncoding.I8,
    torch.int16: WeightEncoding.I16,
}
KV_FORMATS = {KvDtype.INT8: WeightEncoding.I8, KvDtype.FP8: WeightEncoding.FP8, KvDtype.FP4: WeightEncoding.FP4}


class OpKind(IntEnum):
    """The operations of csrc/ops.h."""

    EMBED = 0
    NORM = 1
    SELECT = 2
    STAGE = 3
    LINEAR = 4
    LINEAR_ADD = 5
    LINEAR_GATE = 6
    STORE_KV = 7
    ATTEND = 8
    SAMPLE = 9
    NORM_HEADS = 10
    CLEAR = 11
    ROUTE = 12
    STAGE_EXPERT = 13
    ADD_BIAS = 14
    ADD_NORMED = 15
    NORM_QK = 16
    LORA = 17


class CBatch(ctypes.Structure):
    """The C form of a `ForwardBatch`."""

    _fields_ = (
        *typed(c_int64, "row_count scored_count tile_count"),
        *typed(c_void_p, "rows scored pages tiles score_targets adapters"),
    )


class CActivation(ctypes.Structure):
    """The C form of an `Activation`."""

    _fields_ = typed(c_double, "slope cubic limit up_offset")


class CLora(ctypes.Structure):
    """The C form of a `Lora`."""

    _fields_ = (*typed(c_void_p, "a b ranks"), *typed(c_int64, "parts max_rank"), ("starts", c_int64 * 4))


class SampleOutput(ctypes.Structure):
    """Where the sampler writes the best `width` tokens of each row."""

    _fields_ = typed(c_int64, "vocabulary width") + typed(c_void_p, "tokens probabilities")


class ExpertRows(ctypes.Structure):
    """The rows that were routed to one expert."""

    _fields_ = typed(c_int64, "count") + typed(c_void_p, "rows")


class Groups(ctypes.Structure):
    """Everything but the codes of a matrix that is quantised in groups."""

    _fields_ = typed(c_void_p, "scales factors table") + typed(c_int64, "group has_zeros")


class Compressed(ctypes.Structure):
    """Everything but the panels of a matrix of compressed bfloat16."""

    _fields_ = typed(c_void_p, "high_bytes starts outliers")


class Op(ctypes.Structure):
    """One recorded operation. Its kind decides what each pointer means."""

    _fields_ = (
        typed(c_int64, "kind format scored x_width y_width")
        + typed(c_double, "epsilon")
        + typed(c_void_p, "x y weight extra expert_rows bias update activation")
    )


def _path(variant: str) -> Path:
    return Path(__file__).with_name(f"lib{variant}.abi3.so")


@functools.cache
def load(variant: str) -> ctypes.CDLL:
    """Opens a build of the library, and declares the types of its functions."""
    library = ctypes.CDLL(str(_path(variant)))
    for name, result, arguments in (
        ("cpu_level", c_int64, []),
        ("lanes", c_int64, []),
        ("streams", c_int64, []),
        ("has_i16", c_int64, []),
        ("has_b12", c_int64, []),
        ("compress", c_int64, [c_void_p, c_int64, c_int64, c_void_p, c_void_p, c_int64]),
        ("staged_floats", c_int64, [c_int64, c_int64]),
        ("team_start", c_void_p, [c_int64]),
        ("team_stop", None, [c_void_p]),
        ("run", c_int64, [c_void_p, c_void_p, c_int64, c_void_p]),
        ("move", None, [c_void_p, c_int64, c_void_p, c_void_p, c_int64]),
        ("copy_page", None, [c_void_p, c_int64, c_int64, c_void_p, c_int64, c_int64]),
    ):
        function = getattr(library, f"specfleet_{name}")
        function.restype = result
        function.argtypes = arguments
    return library


def usable_variants() -> list[str]:
    """The builds that are installed and that this processor can run, the fastest last."""
    if not _path("portable").exists():
        return []
    return [name for name in VARIANTS[: load("portable").specfleet_cpu_level() + 1] if _path(name).exists()]
