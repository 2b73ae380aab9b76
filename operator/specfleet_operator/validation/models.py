"""Everything that `podTemplate` may hold. Whatever is not here, a field of a later Kubernetes too, is refused.

A field of type Any grants nothing, and the API server checks its form.
"""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticCustomError

from specfleet_operator.kube.names import CACHE_VOLUME, ENGINE, PLUGIN_VOLUME, SCRATCH_VOLUME, SHM_VOLUME, STORE_VOLUME
from specfleet_operator.validation import rules

CONFLICT = "conflict"
"""The type of an error that is about several values. Its message reads on from the path."""


def _conflict(text: str) -> PydanticCustomError:
    return PydanticCustomError(CONFLICT, "{text}", {"text": text})


def _unique(field: str) -> AfterValidator:
    """Lists are merged by this field of their entries, so each entry needs its own."""

    def validate(entries: list[BaseModel]) -> list[BaseModel]:
        keys = [getattr(entry, field) for entry in entries]
        if None in keys or len(set(keys)) < len(keys):
            raise _conflict(f": each entry needs a {to_camel(field)} of its own")
        return entries

    return AfterValidator(validate)


class _Closed(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid")


class _Identity(_Closed):
    run_as_user: rules.NonRootId = None
    run_as_group: rules.NonRootId = None
    run_as_non_root: rules.OnlyTrue = None
    seccomp_profile: rules.OnlyDefaultSeccomp = None


class _PodSecurityContext(_Identity):
    fs_group: rules.NonRootId = None
    supplemental_groups: list[rules.NonRootId] | None = None
    fs_group_change_policy: str | None = None


class _Capabilities(_Closed):
    drop: rules.OnlyAllCapabilities = None


class _ContainerSecurityContext(_Identity):
    read_only_root_filesystem: Any = None
    privileged: rules.OnlyFalse = None
    allow_privilege_escalation: rules.OnlyFalse = None
    capabilities: _Capabilities | None = None


class _ConfigMapKey(_Closed):
    name: rules.ConfigMapName = None
    key: str | None = None
    optional: Any = None


class _VariableSource(_Closed):
    field_ref: Any = None
    config_map_key_ref: _ConfigMapKey | None = None


class _Variable(_Closed):
    name: rules.VariableName = None
    value: str | None = None
    value_from: _VariableSource | None = None


class _VolumeMount(_Closed):
    name: rules.MountName = None
    mount_path: rules.MountPath = None
    sub_path: str | None = None
    read_only: Any = None


class _ProbeTiming(_Closed):
    initial_delay_seconds: Any = None
    period_seconds: Any = None
    timeout_seconds: Any = None
    failure_threshold: Any = None


class _Container(_Closed):
    name: rules.ContainerName = ENGINE
    env: Annotated[list[_Variable], _unique("name")] | None = None
    volume_mounts: Annotated[list[_VolumeMount], _unique("mount_path")] | None = None
    image_pull_policy: str | None = None
    startup_probe: _ProbeTiming | None = None
    liveness_probe: _ProbeTiming | None = None
    readiness_probe: _ProbeTiming | None = None
    security_context: _ContainerSecurityContext | None = None


class _ConfigMapSource(_Closed):
    name: rules.ConfigMapName = None
    items: Any = None
    default_mode: Any = None
    optional: Any = None


class _ClaimSource(_Closed):
    claim_name: rules.ClaimName = None
    read_only: Any = None


class _HostPathSource(_Closed):
    path: rules.HostPath = None
    type: str | None = None


class _Volume(_Closed):
    name: str | None = None
    empty_dir: Any = None
    config_map: _ConfigMapSource | None = None
    persistent_volume_claim: _ClaimSource | None = None
    host_path: _HostPathSource | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        """A volume with the name of one of the operator's is merged into it, and keeps the operator's source."""
        sources = {to_camel(name) for name in self.model_fields_set} - {"name"}
        if self.name == CACHE_VOLUME:
            raise _conflict(f": the volume {self.name} is the operator's; use spec.modelCache, or another name")
        if self.name in (PLUGIN_VOLUME, STORE_VOLUME):
            raise _conflict(f": the volume {self.name} is the operator's; use another name")
        if self.name in (SCRATCH_VOLUME, SHM_VOLUME) and sources - {"emptyDir"}:
            raise _conflict(f": the volume {self.name} is the operator's and stays an emptyDir; use another name")
        if len(sources) > 1:
            raise _conflict(f" may have only one source, and has {' and '.join(sorted(sources))}")
        return self


class _PullSecret(_Closed):
    name: rules.PullSecretName = None


class _PodSpec(_Closed):
    node_selector: Any = None
    affinity: Any = None
    topology_spread_constraints: Any = None
    scheduler_name: Any = None
    dns_policy: Any = None
    dns_config: Any = None
    host_aliases: Any = None
    host_network: rules.OnlyFalse = None
    host_pid: rules.OnlyFalse = Field(default=None, alias="hostPID")
    host_ipc: rules.OnlyFalse = Field(default=None, alias="hostIPC")
    tolerations: list[Any] | None = None
    runtime_class_name: rules.RuntimeClassName = None
    priority_class_name: rules.PriorityClassName = None
    image_pull_secrets: list[_PullSecret] | None = None
    service_account_name: rules.ServiceAccountName = None
    automount_service_account_token: Any = None
    security_context: _PodSecurityContext | None = None
    volumes: Annotated[list[_Volume], _unique("name")] | None = None
    containers: Annotated[list[_Container], _unique("name")] | None = None

    @field_validator("automount_service_account_token")
    @classmethod
    def _token_needs_a_listed_account(cls, value: object, info: ValidationInfo) -> object:
        if rules.matches(info.data.get("service_account_name"), rules.allowlist_of(info).service_accounts):
            return value
        return rules.require_equal(False, value)


class _PodMetadata(_Closed):
    labels: dict[rules.LabelKey, str] | None = None
    annotations: dict[rules.AnnotationKey, str] | None = None


class _GatewayPodSpec(_Closed):
    node_selector: Any = None
    affinity: Any = None
    topology_spread_constraints: Any = None
    tolerations: list[Any] | None = None
    priority_class_name: rules.PriorityClassName = None
    image_pull_secrets: list[_PullSecret] | None = None


class GatewayPodTemplate(_Closed):
    """A `gateway.podTemplate`. The pod has a ServiceAccount's token, so this cannot change what it runs or dials."""

    metadata: _PodMetadata | None = None
    spec: _GatewayPodSpec | None = None


class PodTemplate(_Closed):
    """A `podTemplate` without its null values. Validate it with the operator's `Allowlist` as the context."""

    metadata: _PodMetadata | None = None
    spec: _PodSpec | None = None
