"""The SpeculativeDeployment resource. The CRD and the reference page are generated from these models.

A model's docstring would become a description in the CRD, so each is described by the field that holds it.
"""

from collections.abc import Mapping
from dataclasses import asdict, fields
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError

from specfleet_api.adapters import DEFAULT_MAX_RANK, DEFAULT_SLOTS, MAX_ADAPTERS, AdapterChoice
from specfleet_api.fields import (
    BucketUrl,
    Duration,
    Endpoint,
    Latency,
    Model,
    Name,
    ObjectName,
    Quantity,
    Retention,
    RevisionId,
    ServedName,
    Size,
    cel_rule,
)
from specfleet_api.kube.labels import RUNTIME_LABEL
from specfleet_api.learning import VERSION_LIMIT
from specfleet_api.policy import K_LIMIT, Policy
from specfleet_api.settings import (
    API_KEY_ENV,
    CaptureSettings,
    DraftChoice,
    DraftQuantization,
    Dtype,
    EngineSettings,
    Eviction,
    GatewaySettings,
    KvDtype,
    Quantization,
)
from specfleet_api.status import Status
from specfleet_api.validation import ADAPTER_RANK_MESSAGE, memory_rules, resources_rules, url_rules
from specfleet_api.vllm import FLAG_RULE
from specfleet_api.vllm_rules import runtime_rules

GROUP = "specfleet.dev"
VERSION = "v1alpha1"
KIND = "SpeculativeDeployment"
PLURAL = "speculativedeployments"

GPU = "nvidia.com/gpu"
HUB_TOKEN_KEY = "HF_TOKEN"
"""The one key that `hubTokenSecret` reads, so that the field cannot draw on a Secret made for something else."""

REPLICA_LIMIT = 10_000

VllmFlag = Annotated[str, Field(max_length=1024, json_schema_extra={"x-kubernetes-validations": [FLAG_RULE]})]


def _from_setting(
    name: str, description: str | None = None, settings: Any = EngineSettings, *, optional: bool = False
) -> Any:
    """A field with the bounds and description of the engine's setting, and unless it is `optional`, its default."""
    setting = next(s for s in fields(settings) if s.name == name)
    text = description or setting.metadata["help"].replace("--memory-fraction", "memoryFraction")
    default = None if optional else setting.default
    return Field(default=default, ge=setting.metadata["min"], le=setting.metadata["max"], description=text)


class RuntimeName(StrEnum):
    SPECFLEET = "Specfleet"
    VLLM = "vLLM"

    @property
    def label(self) -> str:
        """The name as a label's value or a flag's."""
        return self.value.lower()

    @classmethod
    def of_pod(cls, labels: Mapping[str, str]) -> "RuntimeName":
        """The runtime of a pod with these labels. While `spec.runtime` changes, pods of both serve."""
        return next((name for name in cls if name.label == labels.get(RUNTIME_LABEL)), cls.SPECFLEET)


class SpeculationMode(StrEnum):
    ADAPTIVE = "Adaptive"
    FIXED = "Fixed"
    DISABLED = "Disabled"


class Control(StrEnum):
    ACTIVE = "Active"
    ADVISORY = "Advisory"
    PAUSED = "Paused"


class Adapter(Model):
    model_config = ConfigDict(json_schema_extra={"x-kubernetes-validations": [*url_rules()]})

    name: ServedName = Field(description="What a request gives as its model.")
    model: Name = Field(description="A PEFT LoRA adapter for the target: a hub id, folder or URL.")
    revision: Name | None = Field(default=None, description="Its branch, tag or commit on the hub.")

    @property
    def choice(self) -> AdapterChoice:
        return AdapterChoice(self.name, self.model, self.revision)

    @classmethod
    def of(cls, choice: AdapterChoice) -> "Adapter | None":
        """None if no spec could name it."""
        try:
            return cls(**asdict(choice))
        except ValidationError:
            return None


class Target(Model):
    model_config = cel_rule(
        "self.tensorParallel * self.pipelineParallel % self.nodes == 0",
        "tensorParallel times pipelineParallel must be a multiple of nodes",
        {
            "rule": "!has(self.maxAdapterRank) || has(self.adapters) || has(self.adapterSlots)",
            "message": ADAPTER_RANK_MESSAGE,
        },
        *url_rules(),
    )

    model: Name = Field(description="The target model: a hub id, a folder, or an s3:// or oci:// URL.")
    served_name: ServedName | None = Field(
        default=None,
        description="The name that clients see and give, in place of model. A change replaces the pods.",
        exclude_if=lambda name: name is None,  # stored digests of a spec without it stay the same
    )
    revision: Name | None = _from_setting("revision")
    max_model_len: int | None = _from_setting("max_model_len")
    dtype: Dtype = _from_setting("dtype")
    quantization: Quantization = _from_setting("quantization")
    tensor_parallel: int = _from_setting(
        "tensor_parallel", "The GPUs that share each layer, or with device cpu the processes. It must divide the heads."
    )
    pipeline_parallel: int = Field(
        default=1,
        ge=1,
        le=128,
        description="Under vLLM on GPUs, the stages that the layers are split into. Each has tensorParallel GPUs.",
    )
    nodes: int = _from_setting("nodes", "The pods that a replica's GPUs or processes are spread over, evenly.")
    adapters: list[Adapter] | None = Field(
        default=None,
        max_length=MAX_ADAPTERS,
        description="LoRA adapters, which requests choose by model. A change of the list restarts no pod. Adding or"
        " removing the field does, since it reserves memory; [] reserves it for adapters to come.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    )
    adapter_slots: int | None = _from_setting(
        "adapter_slots", f"The adapters that one batch can mix; further ones take turns. By default, {DEFAULT_SLOTS}."
    )
    max_adapter_rank: int | None = _from_setting(
        "max_adapter_rank",
        f"The largest rank of an adapter. Each slot takes memory for one of this rank. By default, {DEFAULT_MAX_RANK}.",
        optional=True,
    )

    @property
    def name(self) -> str:
        """What clients call the target."""
        return self.served_name or self.model

    @property
    def slots(self) -> int:
        """The adapters that a replica has room for at once."""
        return self.adapter_slots or (0 if self.adapters is None else DEFAULT_SLOTS)

    @property
    def at_start(self) -> "Target":
        """What only a new pod can take: the room for adapters, and not the adapters."""
        return self.model_copy(update={"adapters": None, "adapter_slots": self.slots or None})

    @property
    def ranks(self) -> int:
        """The GPUs of one replica, or on a CPU its processes."""
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def ranks_per_pod(self) -> int:
        return self.ranks // self.nodes


class Resources(Model):
    # A device plugin's resource would grant a host device.
    model_config = cel_rule(
        " && ".join(
            f"(!has(self.{side}) || self.{side}.all(name, name in ['cpu', 'memory', 'ephemeral-storage']))"
            for side in ("requests", "limits")
        ),
        f"only cpu, memory and ephemeral-storage may be set; leave out {GPU}, which device cuda asks for",
        *resources_rules(),
    )

    requests: dict[str, Quantity] | None = Field(
        default=None, max_length=4, description="As for a container, such as cpu: 2."
    )
    limits: dict[str, Quantity] | None = Field(
        default=None, max_length=4, description="As for a container, such as memory: 8Gi."
    )


class DraftPool(Model):
    replicas: int = Field(default=1, ge=0, le=REPLICA_LIMIT, description="The draft workers. All engines share them.")
    device: Literal["cuda", "cpu"] | None = Field(default=None, description="Where they run. By default, spec.device.")
    kv_size: Size | None = _from_setting("kv_size", "The KV pool of each. The default is as for an engine.")
    resources: Resources | None = Field(default=None, description="Each worker's CPU, memory and disk.")
    pod_template: dict[str, Any] | None = Field(
        default=None, description="For the workers, in place of spec.podTemplate, and under the same rules."
    )


class LearningStore(Model):
    model_config = cel_rule("has(self.claimName) != has(self.url)", "set exactly one of claimName and url")

    claim_name: ObjectName | None = Field(
        default=None, description="A PersistentVolumeClaim in this namespace, ReadWriteMany if pods span nodes."
    )
    url: BucketUrl | None = Field(default=None, description="s3://BUCKET/PREFIX, reached with spec.storageSecret.")


class Learning(Model):
    store: LearningStore = Field(description="Where samples and learned drafts are kept. Both are user data.")
    sample_ratio: float = _from_setting("capture_ratio", settings=CaptureSettings)
    round_tokens: int = Field(
        default=60_000,
        ge=1000,
        le=10**9,
        description="The new reply tokens that start a round of training. It takes more as gains shrink.",
    )
    retention: Retention = _from_setting("capture_retention", settings=CaptureSettings)
    max_size: Size = _from_setting("capture_max_size", settings=CaptureSettings)
    device: Literal["cuda", "cpu"] | None = Field(
        default=None, description="Where training runs. By default, spec.device. cuda asks for one GPU."
    )
    resources: Resources | None = Field(default=None, description="The trainer's CPU, memory and disk.")
    pod_template: dict[str, Any] | None = Field(
        default=None, description="For the trainer, in place of spec.podTemplate, and under the same rules."
    )
    pinned_version: int | None = Field(
        default=None,
        ge=0,
        le=VERSION_LIMIT,
        description="Serves this version, where 0 is draft.model itself, and trains no other.",
    )
    discard: int = Field(
        default=0, ge=0, le=10**9, description="Any change of this number deletes every sample and learned version."
    )


class Draft(Model):
    model_config = cel_rule(
        "!has(self.pool) || !has(self.learning)",
        "a draft that runs in a pool cannot learn; remove pool or learning",
        *url_rules(),
    )

    model: Name = Field(description="A model with the target's tokenizer, or a trained head: a hub id, folder or URL.")
    revision: Name | None = _from_setting("draft_revision")
    quantization: DraftQuantization = _from_setting("draft_quantization")
    pool: DraftPool | None = Field(default=None, description="Runs the draft in pods of its own.")
    learning: Learning | None = Field(
        default=None, description="Trains better versions of the draft on the fleet's replies, and serves the fastest."
    )

    @property
    def choice(self) -> DraftChoice:
        return DraftChoice(self.model, self.revision, self.quantization)

    @property
    def alone(self) -> "Draft":
        """The model and its format, without where it runs or whether it learns."""
        return self.model_copy(update={"pool": None, "learning": None})


class Speculation(Model):
    model_config = cel_rule("self.k <= self.maxK", "k must not be above maxK; lower k (4 unless set) or raise maxK")

    mode: SpeculationMode = Field(
        default=SpeculationMode.ADAPTIVE,
        description="Adaptive lets the operator choose K and fall back. Fixed drafts a chain of k, Disabled nothing.",
    )
    k: int = Field(
        default=Policy.k,
        ge=1,
        le=K_LIMIT,
        description="The draft model's depth, in tokens. Adaptive starts here, and starts again when this changes.",
    )
    max_k: int = _from_setting("max_k", "The largest K that the operator may choose.")
    lookup: bool = _from_setting(
        "lookup",
        "Whether Adaptive also drafts by repeating earlier text. It goes on in fallback. vLLM does so only without a"
        " draft, and there a change replaces the pods.",
    )
    fallback_below: float = Field(
        default=0.25,
        ge=0,
        le=1,
        description="The acceptance rate under which Adaptive falls back. 0 turns off every fallback but an alert's.",
    )
    unload_after: Duration = Field(
        default="30m",
        description="Under vLLM, how long a fallback lasts before all replicas but one are replaced by pods without"
        " the draft. 0s never does that.",
    )


class HostOffload(Model):
    size: Size = Field(description="Host memory for the KV of preempted requests and cold prefixes, such as 8Gi.")
    dtype: KvDtype = _from_setting("host_offload_dtype")


class KvEviction(Model):
    model_config = cel_rule("has(self.budget) != has(self.ratio)", "eviction needs either budget or ratio")

    policy: Eviction = Field(description="The rule by which a request drops tokens.")
    budget: int | None = _from_setting("kv_budget", "The most tokens that a request keeps.")
    ratio: float | None = _from_setting("kv_ratio", "The share of its tokens that a request drops.")


class KvCache(Model):
    model_config = cel_rule(
        "!has(self.fullPrecisionLayers) || size(self.fullPrecisionLayers) == 0 || self.dtype != 'auto'",
        "fullPrecisionLayers needs a quantised dtype",
    )

    size: Size | None = _from_setting("kv_size")
    memory_fraction: float = _from_setting("memory_fraction")
    dtype: KvDtype = _from_setting("kv_dtype")
    full_precision_layers: list[Annotated[int, Field(ge=-1024, le=1024)]] | None = Field(
        default=None,
        max_length=1024,
        description="The target's layers that keep its dtype in a quantised cache. -1 is the last.",
    )
    prefix_caching: bool = _from_setting("prefix_caching")
    host_offload: HostOffload | None = Field(default=None, description="A second tier. It counts as the pod's memory.")
    eviction: KvEviction | None = Field(default=None, description="Drops tokens of long requests, and so information.")


class Batching(Model):
    max_sequences: int = _from_setting("max_sequences")
    max_tokens: int = _from_setting("max_tokens")


class Slo(Model):
    time_to_first_token: Latency | None = Field(default=None, description="Its 99th percentile, such as 150ms.")
    time_per_output_token: Latency | None = Field(
        default=None,
        description="Its 99th percentile, such as 20ms. The Specfleet runtime also sizes Adaptive drafts by it.",
    )


class Autoscaling(Model):
    model_config = cel_rule(
        "self.minReplicas <= self.maxReplicas", "minReplicas must not be above maxReplicas (8 unless set)"
    )

    min_replicas: int = Field(default=1, ge=0, le=REPLICA_LIMIT, description="The fewest replicas. 0 needs a gateway.")
    max_replicas: int = Field(default=8, ge=1, le=REPLICA_LIMIT, description="The most replicas.")
    kv_usage_target: float = Field(
        default=0.8, gt=0, le=1, description="The share of its KV pool that a replica should have in use."
    )
    scale_down_delay: Duration = Field(
        default="5m", description="How long fewer replicas must have been enough before any is removed."
    )


class Canary(Model):
    weight: int = Field(default=10, ge=1, le=50, description="The percentage of conversations that it gets.")
    duration: Duration = Field(default="10m", description="How long it must serve before it is promoted.")
    max_slowdown: float = Field(
        default=1.3, ge=1, le=100, description="Its time per token may be this many times the old revision's."
    )


class Rollout(Model):
    model_config = cel_rule("self.maxSurge + self.maxUnavailable > 0", "maxSurge and maxUnavailable must not both be 0")

    max_surge: int = Field(default=1, ge=0, le=REPLICA_LIMIT, description="Extra replicas during a rollout.")
    max_unavailable: int = Field(
        default=0,
        ge=0,
        le=REPLICA_LIMIT,
        description="Replicas that may be missing during a rollout. With several replicas, 0 becomes 1 once the"
        " extra one has waited 15 minutes for a node.",
    )
    unroute_delay: Duration = Field(
        default="3s", description="How long a stopping pod still takes requests, while load balancers drop it."
    )
    drain_timeout: Duration = Field(
        default="30m", description="How long a stopping pod has to finish its requests. It goes as soon as they end."
    )
    canary: Canary | None = Field(
        default=None,
        description="Tries each new revision of the target on a share of the traffic. It brings a default gateway.",
    )
    accept: RevisionId | None = Field(
        default=None, description="The id of one revision, which then rolls out without its check and its canary."
    )


class ModelCache(Model):
    model_config = cel_rule("has(self.claimName) != has(self.hostPath)", "set exactly one of claimName and hostPath")

    claim_name: ObjectName | None = Field(
        default=None, description="A PersistentVolumeClaim in this namespace, ReadWriteMany if pods span nodes."
    )
    host_path: Name | None = Field(
        default=None, description="A folder on each node. The operator's allow-list must name it."
    )


class Gateway(Model):
    replicas: int = Field(default=2, ge=1, le=REPLICA_LIMIT, description="The gateway's pods.")
    routing: Literal["Prefix", "RoundRobin"] = Field(
        default="Prefix", description="Prefix follows the engines' caches and load."
    )
    max_streams: int = _from_setting("max_streams", settings=GatewaySettings)
    max_held: int = _from_setting("max_held", settings=GatewaySettings)
    hold_timeout: Duration = Field(
        default="5m", description="How long a request waits for a replica, before it gets 503."
    )
    resources: Resources | None = Field(default=None, description="Each pod's CPU and memory.")
    pod_template: dict[str, Any] | None = Field(
        default=None,
        description="Merged over the gateway's pod: labels, annotations, placement and pull secrets.",
        exclude_if=lambda template: template is None,  # stored digests of a spec without it stay the same
    )


class Tracing(Model):
    endpoint: Endpoint = Field(
        description="A collector that takes OTLP over gRPC, such as http://otel.monitoring:4317.",
    )
    sample_ratio: float = Field(
        default=1, ge=0, le=1, description="The share of requests to trace, among those that bring no trace."
    )


class Cost(Model):
    hourly_price: float = Field(
        ge=0, le=10**6, description="The price of one GPU for an hour, or of one replica on CPUs, in any currency."
    )


class Vllm(Model):
    args: list[VllmFlag] | None = Field(
        default=None,
        max_length=32,
        description="Further flags of vllm serve, each as --flag or --flag=value. Only those that grant nothing.",
    )


class Spec(Model):
    model_config = cel_rule(
        "!has(self.autoscaling) || self.autoscaling.minReplicas > 0 || has(self.gateway)",
        "minReplicas 0 needs spec.gateway, which holds requests while a replica starts",
        *memory_rules(),
        *runtime_rules(),
    )

    runtime: RuntimeName = Field(
        default=RuntimeName.SPECFLEET,
        description="The server in each pod: the bundled engine, or stock vLLM. A change makes a new revision.",
    )
    vllm: Vllm | None = Field(default=None, description="Settings that only runtime vLLM takes.")
    target: Target = Field(description="The model whose output is served.")
    draft: Draft | None = Field(default=None, description="The small model that guesses. Without it, K is 0.")
    device: Literal["cuda", "cpu"] = Field(
        default="cuda",
        description=f"Where the models run. cuda asks for tensorParallel times pipelineParallel of {GPU} a replica.",
    )
    speculation: Speculation = Field(
        default=Speculation(), description="How to draft. A change restarts no pod, but one of maxK does under vLLM."
    )
    kv_cache: KvCache = Field(default=KvCache(), description="The KV pool of each device.")
    batching: Batching = Field(default=Batching(), description="The limits of each replica's batch.")
    slo: Slo | None = Field(default=None, description="Latencies that autoscaling adds replicas to keep.")
    replicas: int = Field(
        default=1,
        ge=0,
        le=REPLICA_LIMIT,
        description="The number of replicas, which kubectl scale and an HPA set. Unused while autoscaling is set.",
    )
    autoscaling: Autoscaling | None = Field(
        default=None, description="Lets the operator scale on KV usage, queue and SLOs."
    )
    rollout: Rollout = Field(default=Rollout(), description="How pods are replaced.")
    control: Control = Field(
        default=Control.ACTIVE,
        description="Active acts on measurements. Advisory follows the spec and only reports what it would do on"
        " measurements. Paused changes nothing but the status.",
    )
    gateway: Gateway | None = Field(default=None, description="Puts the router in front of the engines.")
    tracing: Tracing | None = Field(default=None, description="Sends spans from the gateway and the engines.")
    cost: Cost | None = Field(default=None, description="Puts money beside the hours in status.savings.")
    image: Name | None = Field(
        default=None, description="Another image of the runtime. The operator's allow-list must name it."
    )
    resources: Resources | None = Field(default=None, description="The engine container's CPU, memory and disk.")
    hub_token_secret: ObjectName | None = Field(
        default=None,
        description=f"A Secret in this namespace whose key {HUB_TOKEN_KEY} holds the token for a gated model.",
    )
    api_key_secret: ObjectName | None = Field(
        default=None,
        description=f"A Secret in this namespace whose key {API_KEY_ENV} holds the key that requests must carry.",
    )
    storage_secret: ObjectName | None = Field(
        default=None,
        description="A Secret in this namespace for s3:// and oci:// URLs. A bucket takes AWS_ACCESS_KEY_ID and"
        " AWS_SECRET_ACCESS_KEY, with any of AWS_SESSION_TOKEN, AWS_DEFAULT_REGION and AWS_ENDPOINT_URL. A registry"
        " takes SPECFLEET_REGISTRY_AUTH, with the text of a Docker config.json.",
    )
    model_cache: ModelCache | None = Field(
        default=None, description="Where replicas share downloaded models. Without it, each pod downloads its own."
    )
    pod_template: dict[str, Any] | None = Field(
        default=None,
        description="Merged over the built pod: node selector, tolerations, affinity, labels, variables and more."
        " What would grant a privilege is refused.",
    )

    @property
    def pool(self) -> DraftPool | None:
        return self.draft.pool if self.draft else None

    @property
    def learning(self) -> Learning | None:
        return self.draft.learning if self.draft else None

    @property
    def swappable(self) -> Draft | None:
        """The draft, if engines can take another while they serve."""
        fixed = self.runtime is not RuntimeName.SPECFLEET or self.pool
        return self.draft.alone if self.draft and not fixed else None


class Metadata(Model):
    name: str
    namespace: str = "default"
    uid: str = ""
    generation: int = 0
    resource_version: str = ""
    deletion_timestamp: datetime | None = None


class SpeculativeDeployment(Model):
    """Serves one model, and keeps choosing the draft depth, fallback and replicas from what it measures."""

    metadata: Metadata
    spec: Spec = Field(description="What to serve. The operator never writes it.")
    status: Status = Field(default=Status(), description="What the operator sees and has decided.")
