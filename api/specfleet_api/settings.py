"""The settings that engines and gateways start with. Each field is a flag of the command."""

import re
from collections.abc import Iterable
from dataclasses import MISSING, dataclass, field, fields
from enum import StrEnum
from typing import Any

from specfleet_api.adapters import (
    DEFAULT_MAX_RANK,
    DEFAULT_SLOTS,
    NAME_PATTERN,
    NAME_RULE,
    AdapterChoice,
    checked_choices,
)
from specfleet_api.policy import K_LIMIT, Mode, Policy
from specfleet_api.util.coercion import coerce, is_whole
from specfleet_api.util.duration import latency_s, seconds
from specfleet_api.util.quantity import parse_bytes

HTTP_PORT = 8000
GRPC_PORT = 9000
CONTROL_PORT = 9001
RANK_PORT = 9002

HOST_ENV = "SPECFLEET_HOST"
"""Names the address to bind, and overrides `--host`."""
CONTROL_TOKEN_ENV = "SPECFLEET_CONTROL_TOKEN"
"""The bearer token that `Control` calls must carry in their `authorization` metadata."""
API_KEY_ENV = "SPECFLEET_API_KEY"
"""The API key, unless `--api-key` gives one. It is also the one key that `apiKeySecret` reads."""

LOG_REQUESTS_ENV = "SPECFLEET_LOG_REQUESTS"
"""Switches the request log on."""
STUCK_ENV = "SPECFLEET_STUCK_AFTER"
"""Overrides `STUCK_S`."""
CPU_REQUEST_ENV = "SPECFLEET_CPU_REQUEST"
"""The container's CPU request, in whole cores. Without a CPU limit, it sets the default of `--threads`."""
TRACES_ENV = "OTEL_EXPORTER_OTLP_ENDPOINT"
"""The collector that spans are sent to."""

LEAST_KV_BUDGET = 64
"""The fewest tokens that eviction may leave a request."""
STUCK_S = 120
"""A step that takes this long is taken to be stuck."""
RETIRE_S = 9
"""When a worker must stop, its leader fails /health this long before it refuses requests.

That is three readiness probes, and time to tell the nodes.
"""

REPEATED_FLAGS = {"adapters": "--adapter"}
"""The settings that are lists, each with the flag that gives one item."""

EXIT_CANNOT_START = 78
"""The exit status after a `StartupError`. The last line of the log is then `error: <cause>`."""
EXIT_TRY_AGAIN = 75
"""The exit status after a `TransientStartupError`, with the same last line."""


class StartupError(Exception):
    """The engine cannot start with these settings. The message names the cause and the remedy."""

    exit_status = EXIT_CANNOT_START


class TransientStartupError(StartupError):
    """A start failed for a cause that may pass by itself, such as an outage of the hub. The same start may yet work."""

    exit_status = EXIT_TRY_AGAIN


class Device(StrEnum):
    AUTO = "auto"
    CUDA = "cuda"
    CPU = "cpu"


class Dtype(StrEnum):
    AUTO = "auto"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


class Quantization(StrEnum):
    NONE = "none"
    INT8 = "int8"
    INT4 = "int4"
    FP8 = "fp8"


class DraftQuantization(StrEnum):
    AUTO = "auto"
    NONE = "none"
    INT8 = "int8"
    INT4 = "int4"
    FP8 = "fp8"


class KvDtype(StrEnum):
    AUTO = "auto"
    FP8 = "fp8"
    INT8 = "int8"
    FP4 = "fp4"


class Eviction(StrEnum):
    SLIDING_WINDOW = "SlidingWindow"
    H2O = "H2O"
    SNAP_KV = "SnapKV"
    SKETCH = "Sketch"


class Backend(StrEnum):
    AUTO = "auto"
    REFERENCE = "reference"
    CPU = "cpu"
    CUDA = "cuda"


def _setting(default: Any, text: str, low: float | None = None, high: float | None = None) -> Any:
    """Declares a setting with its help text and bounds. The flags and the CRD's fields derive from these."""
    return field(default=default, metadata={"help": text, "min": low, "max": high})


def _check_fields(settings: Any) -> None:
    """Gives each field its declared type, and checks its bounds. The owner of a repeated one checks that itself."""
    for setting in fields(settings):
        if setting.name in REPEATED_FLAGS:
            continue
        try:
            value: Any = coerce(getattr(settings, setting.name), setting.type)
        except ValueError as error:
            raise StartupError(f"{flag(setting.name)} {error}") from error
        object.__setattr__(settings, setting.name, value)
        low = setting.metadata["min"]
        high = setting.metadata["max"]
        if value is not None and low is not None and not low <= value <= (high or value):
            allowed = f"from {low} to {high}" if high else f"at least {low}"
            raise StartupError(f"{flag(setting.name)} must be {allowed}, not {value}")


@dataclass(frozen=True)
class DraftChoice:
    """The draft model, which can change while an engine serves."""

    model: str
    revision: str | None = None
    quantization: DraftQuantization = DraftQuantization.AUTO
    learned: str = ""
    """The name, in the engine's store, of a learned version that serves in the model's place."""

    def __str__(self) -> str:
        named = self.model + (f" at {self.revision}" if self.revision else "")
        return f"{named}, learned {self.learned.rpartition('/')[2]}" if self.learned else named


@dataclass(frozen=True)
class CaptureSettings:
    """Which replies an engine keeps for `specfleet learn`, where, and for how long."""

    capture: str | None = _setting(None, "Samples finished replies into this folder or s3:// URL. They are user data.")
    capture_ratio: float = _setting(1.0, "The share of replies that are sampled.", 0, 1)
    capture_retention: str = _setting("168h", "How long a sample is kept.")
    capture_max_size: str = _setting("1Gi", "The most that samples may take up. The oldest go first.")

    def __post_init__(self) -> None:
        _check_fields(self)
        if self.capture and "://" in self.capture and not re.match(r"s3://[^/]", self.capture):
            raise StartupError(f"--capture takes a folder or s3://BUCKET/PREFIX, not {self.capture!r}")
        for name, parsed in (("capture_retention", "retention_s"), ("capture_max_size", "max_bytes")):
            try:
                if not getattr(self, parsed):
                    raise ValueError("it must be above zero")
            except ValueError as error:
                raise StartupError(f"{flag(name)}: {error}") from error
        for setting in fields(self):
            if not self.capture and getattr(self, setting.name) != setting.default:
                raise StartupError(f"{flag(setting.name)} needs a folder or URL in --capture")

    @property
    def retention_s(self) -> int:
        return seconds(self.capture_retention)

    @property
    def max_bytes(self) -> int:
        return parse_bytes(self.capture_max_size)


@dataclass(frozen=True)
class GatewaySettings:
    """The gateway's limits."""

    max_streams: int = _setting(4096, "The most open requests. Further ones get 429.", 1, 1_000_000)
    max_held: int = _setting(256, "The most requests that wait for a replica to start. Further ones get 429.", 0, 65536)
    hold_timeout: int = _setting(300, "The seconds that a request waits for a replica, before it gets 503.", 0)

    def __post_init__(self) -> None:
        _check_fields(self)


@dataclass(frozen=True)
class EngineSettings:
    """What an engine starts with. Settings that do not fit together raise `StartupError`."""

    model: str = _setting(MISSING, "The target model: a hub id, a folder, or an s3:// or oci:// URL.")
    revision: str | None = _setting(None, "The target's branch, tag or commit on the hub.")
    dtype: Dtype = _setting(Dtype.AUTO, "The type of weights and activations. auto is the checkpoint's own.")
    max_model_len: int | None = _setting(
        None, "The most tokens in a request, prompt and output together. By default, the model's limit.", 2
    )
    draft: str | None = _setting(
        None, "A model with the target's tokenizer, or a trained head: a hub id, folder or URL."
    )
    draft_revision: str | None = _setting(None, "The draft's branch, tag or commit on the hub.")
    draft_quantization: DraftQuantization = _setting(
        DraftQuantization.AUTO, "The format of the draft's weights. auto is int8 where that is faster."
    )
    device: Device = _setting(Device.AUTO, "Where the models run. auto takes a GPU if there is one.")
    backend: Backend = _setting(Backend.AUTO, "The kernels. auto is the device's own; reference is plain PyTorch.")
    threads: int | None = _setting(None, "CPU threads. By default, the cores that the process may use.", 1, 256)
    mode: Mode = _setting(Mode.ADAPTIVE, "adaptive drafts trees where they pay, fixed a chain of K, disabled nothing.")
    k: int | None = _setting(
        None,
        "The draft model's depth, in tokens; 0 turns it off. By default, --max-k when adaptive and 4 when fixed.",
        0,
        K_LIMIT,
    )
    max_k: int = _setting(16, "The largest K that --k or Control may set.", 1, K_LIMIT)
    lookup: bool = _setting(True, "When adaptive, also draft by repeating the request's own text and recent outputs.")
    time_per_output_token: str | None = _setting(
        None, "When adaptive, the objective past which no request's drafts may push another, such as 20ms."
    )
    kv_size: str | None = _setting(
        None,
        "The KV pool for target and draft together, such as 2Gi. By default, what --memory-fraction leaves on a GPU;"
        " on a CPU, 2Gi or one full-length request if that is more.",
    )
    memory_fraction: float = _setting(0.9, "The share of a GPU's memory for weights, passes and KV pool.", 0.05, 1)
    max_sequences: int = _setting(256, "The most requests that run at once.", 1, 4096)
    max_tokens: int = _setting(8192, "The most tokens in one step, over all requests.", 16, 65536)
    max_queue: int = _setting(1024, "The most requests that may wait for a place. Further ones get 429.", 0)
    kv_dtype: KvDtype = _setting(
        KvDtype.AUTO, "The KV cache's format. auto is the model's dtype; the others hold more tokens, less exactly."
    )
    full_precision_layers: str | None = _setting(
        None, "The target's layers that keep its dtype in a quantised cache, such as 0,1,-1. -1 is the last."
    )
    prefix_caching: bool = _setting(True, "Whether requests in the same cache scope share the KV of a common start.")
    host_offload: str | None = _setting(
        None, "Host memory for the KV of preempted requests and cold prefixes, such as 8Gi."
    )
    host_offload_dtype: KvDtype = _setting(
        KvDtype.AUTO, "The host tier's format. auto is the pool's; a smaller one holds more tokens, less exactly."
    )
    eviction: Eviction | None = _setting(None, "The rule by which a request drops tokens. Dropping loses information.")
    kv_budget: int | None = _setting(None, "For eviction: the most tokens that a request keeps.", LEAST_KV_BUDGET)
    kv_ratio: float | None = _setting(None, "For eviction: the share of its tokens that a request drops.", 0.01, 0.99)
    tensor_parallel: int = _setting(1, "The GPUs, or on a CPU the processes, that share the target's layers.", 1, 128)
    nodes: int = _setting(1, "The machines that those are spread over, evenly.", 1, 128)
    quantization: Quantization = _setting(
        Quantization.NONE, "Rounds the target's weights at load. A checkpoint that comes quantised needs no setting."
    )
    adapters: tuple[AdapterChoice, ...] = _setting(
        (),
        "A PEFT LoRA adapter, as NAME=FOLDER, NAME=URL or NAME=HUB_ID[@REVISION]. Requests give NAME as their model.",
    )
    adapter_slots: int | None = _setting(
        None,
        f"The adapters that one batch can mix; further ones take turns. By default, {DEFAULT_SLOTS} with --adapter,"
        " and no room for adapters without.",
        1,
        32,
    )
    max_adapter_rank: int = _setting(
        DEFAULT_MAX_RANK, "The largest rank of an adapter. Each slot takes memory for one of this rank.", 1, 256
    )
    served_name: str | None = _setting(
        None, "The name that clients see and give for the target, in place of its hub id, folder or URL."
    )

    def __post_init__(self) -> None:
        self._write_numbers_as_text()
        _check_fields(self)
        try:
            object.__setattr__(self, "adapters", checked_choices(self.adapters or ()))
        except ValueError as error:
            raise StartupError(f"{flag('adapters')}: {error}") from error
        if self.k is not None and self.k > self.max_k:
            raise StartupError(f"--k {self.k} is above --max-k {self.max_k}; lower the one or raise the other")
        for name, parsed in (
            ("time_per_output_token", "time_per_output_token_s"),
            ("kv_size", "kv_bytes"),
            ("host_offload", "host_bytes"),
            ("full_precision_layers", "full_layers"),
        ):
            try:
                getattr(self, parsed)
            except ValueError as error:
                raise StartupError(f"{flag(name)}: {error}") from error
        limits = (self.kv_budget is not None) + (self.kv_ratio is not None)
        for wrong, message in (
            (
                self.tensor_parallel % self.nodes,
                f"--tensor-parallel {self.tensor_parallel} must be a multiple of --nodes {self.nodes}",
            ),
            (
                self.served_name is not None and not re.fullmatch(NAME_PATTERN, self.served_name),
                f"--served-name takes {NAME_RULE}, not {self.served_name!r:.140}",
            ),
            (self.draft_revision and not self.draft, "--draft-revision needs --draft"),
            (
                self.max_adapter_rank != DEFAULT_MAX_RANK and not self.slots,
                "--max-adapter-rank needs --adapter or --adapter-slots",
            ),
            (self.eviction and limits != 1, "--eviction needs either --kv-budget or --kv-ratio"),
            (limits and not self.eviction, "--kv-budget and --kv-ratio need --eviction"),
            (self.full_layers and self.kv_dtype == KvDtype.AUTO, "--full-precision-layers needs a --kv-dtype"),
            (
                self.host_offload_dtype != KvDtype.AUTO and not self.host_offload,
                "--host-offload-dtype needs --host-offload",
            ),
        ):
            if wrong:
                raise StartupError(message)

    def _write_numbers_as_text(self) -> None:
        """A Python program may give a size as a number of bytes, and layers as a number or a list."""
        for name in ("kv_size", "host_offload"):
            size = getattr(self, name)
            if size is not None and not isinstance(size, str):
                if not is_whole(size):
                    raise StartupError(f"{flag(name)} must be a number of bytes or a size like 2Gi, not {size!r:.80}")
                object.__setattr__(self, name, str(int(size)))
        layers: object = self.full_precision_layers
        if isinstance(layers, int):
            layers = [layers]
        if isinstance(layers, list | tuple | set | range):
            object.__setattr__(self, "full_precision_layers", ",".join(map(str, layers)) or None)

    @property
    def name(self) -> str:
        """What clients call the target."""
        return self.served_name or self.model

    @property
    def draft_choice(self) -> DraftChoice | None:
        return DraftChoice(self.draft, self.draft_revision, self.draft_quantization) if self.draft else None

    @property
    def slots(self) -> int:
        """The adapters that the target has room for at once."""
        return self.adapter_slots or (DEFAULT_SLOTS if self.adapters else 0)

    @property
    def local_ranks(self) -> int:
        """The ranks on each node."""
        return self.tensor_parallel // self.nodes

    @property
    def time_per_output_token_s(self) -> float:
        """0 if there is no objective."""
        return 0 if self.time_per_output_token is None else latency_s(self.time_per_output_token)

    @property
    def kv_bytes(self) -> int | None:
        return None if self.kv_size is None else parse_bytes(self.kv_size)

    @property
    def host_bytes(self) -> int | None:
        return None if self.host_offload is None else parse_bytes(self.host_offload)

    @property
    def full_layers(self) -> list[int]:
        """`full_precision_layers` as numbers."""
        words = (self.full_precision_layers or "").replace(",", " ").split()
        wrong = [word for word in words if not re.fullmatch(r"-?[0-9]{1,6}", word)]
        if wrong:
            raise ValueError(f"{wrong[0]!r:.40} is not a layer's number; write a list such as 0,1,-1")
        return list(map(int, words))

    @property
    def policy(self) -> Policy:
        """The policy that the engine starts with."""
        usual = self.max_k if self.mode == Mode.ADAPTIVE else min(Policy.k, self.max_k)
        k = usual if self.k is None else self.k
        return Policy(self.mode, k, lookup=self.lookup, time_per_output_token_s=self.time_per_output_token_s)

    def to_args(self) -> list[str]:
        """The arguments of `specfleet serve` for these settings. No value can be taken for a flag."""
        changed = [s.name for s in fields(self) if s.name != "model" and getattr(self, s.name) != s.default]
        return [*(each for name in changed for each in _arguments(name, getattr(self, name))), "--", self.model]


def flag(name: str) -> str:
    """A setting's flag: `max_k` gives `--max-k`."""
    return REPEATED_FLAGS.get(name) or "--" + name.replace("_", "-")


def _arguments(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [f"{flag(name)}={each}" for each in (value if name in REPEATED_FLAGS else [value])]


def describe(name: str) -> str:
    """A setting's help text, for a command that declares the flag itself."""
    return str(next(s.metadata["help"] for s in fields(EngineSettings) if s.name == name))


def address(host: str, port: int) -> str:
    """HOST:PORT, with an IPv6 host in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def checked_addresses(addresses: Iterable[str], name: str) -> tuple[str, ...]:
    """Returns the addresses sorted, and each once. A malformed one raises an error that names `name`."""
    found = tuple(sorted(set(addresses)))
    for each in found:
        match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[A-Za-z0-9_.-]+):([0-9]{1,5})", each)
        if not (match and 0 < int(match[2]) < 65536):
            raise StartupError(f"{name} takes HOST:PORT, such as 127.0.0.1:{GRPC_PORT}, not {each!r:.80}")
    return found
