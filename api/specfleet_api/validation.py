"""The resource's rules in CEL, which the API server checks at apply. Each message says what to write.

Before Kubernetes 1.33, a write to `status` is checked against every rule, and in any version a write to `scale` is
checked against the rules of the whole spec. So a rule that a stored resource may break must let an unchanged value
pass, which `unless_unchanged` arranges.
"""

from dataclasses import dataclass
from typing import Any

from pydantic import GetJsonSchemaHandler

from specfleet_store.weights.url import ANY_URL, OCI_URL, REVISION_MESSAGE, S3_URL, URL_MESSAGE

Rule = dict[str, Any]

SIDES = ("requests", "limits")
MOST_CORES = 4096
LEAST_BYTES = 2**20

# `specfleet plan` checks the same rules in Python, and gives the same messages.
CORES_MESSAGE = f"{{side}}.cpu must be from 0 to {MOST_CORES} cores; write 2, or 500m for half of one"
BYTES_MESSAGE = "{side}.{name} is under 1Mi; write a size such as 512Mi or 8Gi (m is a thousandth of a byte)"
REQUEST_MESSAGE = "requests.{name} is above limits.{name}; lower the one or raise the other"
ENGINE_MEMORY_MESSAGE = (
    "resources.limits.memory must be above kvCache.hostOffload.size plus, on a CPU, kvCache.size for each"
    " process, and leave room for the weights; raise the limit or lower those sizes"
)
ADAPTER_RANK_MESSAGE = "maxAdapterRank needs adapters; set that, to [] if there are none yet, or remove maxAdapterRank"
ADAPTER_NAME_MESSAGE = (
    "the resource's name, target.model and target.servedName all name the base model; give the adapter another name"
)
POOL_MEMORY_MESSAGE = (
    "on a CPU, draft.pool.resources.limits.memory must be above draft.pool.kvSize, and leave room for the"
    " weights; raise the limit or lower the size"
)


@dataclass(frozen=True)
class Explained:
    """Annotates a string that has a pattern. The API server then refuses a bad value with `message` alone."""

    message: str

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = dict(handler(core_schema))
        rule = f"self.matches(r'{schema.pop('pattern')}')"
        return schema | {"x-kubernetes-validations": [{"rule": rule, "message": self.message}]}


def unless_unchanged(rule: str, message: str, *fields: str) -> Rule:
    """A rule that an update may go on breaking while these fields, or else the whole value, stay as they are."""
    same = " && ".join(map(_unchanged, fields)) or "oldSelf.value() == self"
    return {"rule": f"{rule} || (oldSelf.hasValue() && {same})", "message": message, "optionalOldSelf": True}


QUANTITY_RULE = {
    # The pattern refuses signs and exponents. A longer one would pass the cost budget of Kubernetes 1.30.
    "rule": "type(self) == int || (isQuantity(self) && !self.matches('[eE+-][0-9]'))",
    "message": "write a quantity such as 2, 500m or 8Gi; units of bytes have no B",
}


def url_rules() -> list[Rule]:
    """The rules for the `model` and `revision` of a target, a draft or an adapter. `url_problem` is their twin."""
    no_url = f"!self.model.matches(r'^{ANY_URL}')"
    return [
        unless_unchanged(f"{no_url} || self.model.matches(r'^({S3_URL}|{OCI_URL})$')", URL_MESSAGE, "model"),
        unless_unchanged(f"{no_url} || !has(self.revision)", REVISION_MESSAGE, "model", "revision"),
    ]


def resources_rules() -> list[Rule]:
    """The rules for the amounts in a `resources` block."""
    rules = []
    for side in SIDES:
        cores = f"self.{side}['cpu']"
        rule = f"{_unset(side, 'cpu')} || ({_number(cores)} >= 0.0 && {_number(cores)} <= {MOST_CORES}.0)"
        rules.append(unless_unchanged(rule, CORES_MESSAGE.format(side=side)))
        for name in ("memory", "ephemeral-storage"):
            size = _number(f"self.{side}['{name}']")
            rule = f"{_unset(side, name)} || {size} >= {LEAST_BYTES}.0 || {size} == 0.0"
            rules.append(unless_unchanged(rule, BYTES_MESSAGE.format(side=side, name=name)))
    for name in ("cpu", "memory", "ephemeral-storage"):
        request, limit = (_number(f"self.{side}['{name}']") for side in SIDES)
        # The margin is for rounding: 0.3 and 300m differ as floats.
        rule = f"{_unset('requests', name)} || {_unset('limits', name)} || {request} <= {limit} * 1.000000001"
        rules.append(unless_unchanged(rule, REQUEST_MESSAGE.format(name=name)))
    return rules


def memory_rules() -> list[Rule]:
    """The rules of a spec that keep a pod's KV within its memory limit."""
    host_tier = _size("self.kvCache.hostOffload.size")
    ranks = "double(self.target.tensorParallel / self.target.nodes)"
    pools = f"(self.device == 'cpu' ? {_size('self.kvCache.size')} * {ranks} : 0.0)"
    pool_on_cpu = "self.?draft.?pool.?device.orValue(self.device) == 'cpu'"
    return [
        unless_unchanged(
            _within_limit(f"{host_tier} + {pools}", "self.resources"),
            ENGINE_MEMORY_MESSAGE,
            *("resources", "kvCache", "device", "target.tensorParallel", "target.nodes"),
        ),
        unless_unchanged(
            f"!({pool_on_cpu}) || {_within_limit(_size('self.draft.pool.kvSize'), 'self.draft.pool.resources')}",
            POOL_MEMORY_MESSAGE,
            *("draft.pool.resources", "draft.pool.kvSize", "draft.pool.device", "device"),
        ),
    ]


def _within_limit(needed: str, resources: str) -> str:
    limit = f"{resources}.limits['memory']"
    present = f"({_has(f'{resources}.limits')} && 'memory' in {resources}.limits)"
    # A limit of 0 is no limit, and one under 1Mi has a rule of its own.
    return f"!{present} || {_malformed(limit)} || {_number(limit)} < {LEAST_BYTES}.0 || {needed} < {_number(limit)}"


def _has(path: str) -> str:
    """Whether a field and all above it exist. Values are read apart from this, since an optional has no known cost."""
    return f"{path.replace('.', '.?')}.hasValue()"


def _unchanged(field: str) -> str:
    had = _has(f"oldSelf.{field}")
    return f"({_has(f'self.{field}')} ? {had} && oldSelf.value().{field} == self.{field} : !{had})"


def _size(path: str) -> str:
    """The bytes of an optional `Size`. It is 0 if that is absent, or malformed, which has a rule of its own."""
    return f"({_has(path)} && isQuantity({path}) ? quantity({path}).asApproximateFloat() : 0.0)"


def _unset(side: str, name: str) -> str:
    """Whether an amount is absent, or malformed, which has a rule of its own."""
    amount = f"self.{side}['{name}']"
    return f"!has(self.{side}) || !('{name}' in self.{side}) || {_malformed(amount)}"


def _malformed(amount: str) -> str:
    return f"(type({amount}) == string && !isQuantity({amount}))"


def _number(amount: str) -> str:
    return f"(type({amount}) == int ? double({amount}) : quantity({amount}).asApproximateFloat())"
