"""The base model and the field types from which the resource is built."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

from specfleet_api.adapters import NAME_PATTERN, NAME_RULE
from specfleet_api.validation import QUANTITY_RULE, Explained, Rule

Name = Annotated[
    str,
    Field(max_length=1024, pattern=r"^[^\x00-\x20]([^\x00-\x1f]*[^\x00-\x20])?$"),
    Explained("write a name on one line, with no space at either end"),
]
ServedName = Annotated[
    str, Field(max_length=128, pattern=f"^{NAME_PATTERN}$"), Explained(f"write a name of {NAME_RULE}")
]
Duration = Annotated[
    str,
    Field(min_length=2, max_length=32, pattern=r"^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?$"),
    Explained("write a duration in whole hours, minutes and seconds, such as 45s, 5m or 1h30m"),
]
Retention = Annotated[
    str,
    Field(max_length=32, pattern=r"^([1-9][0-9]{0,3}h([0-9]{1,2}m)?|[1-9][0-9]{0,4}m)$"),
    Explained("write a duration above zero in whole hours and minutes, such as 30m or 168h"),
]
BucketUrl = Annotated[
    str,
    Field(max_length=512, pattern=r"^s3://[a-z0-9][-.a-z0-9]{1,61}[a-z0-9](/[-=\w][-.=\w]*)*/?$"),
    Explained("write s3://BUCKET/PREFIX, with only letters, digits, '-', '_', '.' and '=' in the prefix"),
]
Latency = Annotated[
    str,
    Field(max_length=32, pattern=r"^([1-9][0-9]{0,5}(\.[0-9]{1,3})?|0\.[0-9]{0,2}[1-9][0-9]{0,2})m?s$"),
    Explained("write a time above zero in ms or s, such as 150ms or 1.5s"),
]
Size = Annotated[
    str,
    Field(max_length=32, pattern=r"^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([KMGT]i|[kMGT])$"),
    Explained("write a size above zero, such as 512Mi, 2Gi or 2G; units have no B"),
]
ObjectName = Annotated[
    str,
    Field(max_length=253, pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"),
    Explained("write the object's name, in lower-case letters, digits, '-' and '.'"),
]
Endpoint = Annotated[
    str,
    Field(max_length=300, pattern=r"^https?://[-A-Za-z0-9._:\[\]]+/?$"),
    Explained("write an address with no path, such as http://otel.monitoring:4317"),
]
RevisionId = Annotated[
    str,
    Field(max_length=14, pattern=r"^rev-[0-9a-f]{10}$"),
    Explained("write the revision's id from the resource's conditions, such as rev-3f9a1c27d4"),
]
Quantity = Annotated[
    int | str, WithJsonSchema({"x-kubernetes-int-or-string": True, "x-kubernetes-validations": [QUANTITY_RULE]})
]


def cel_rule(rule: str, message: str, *more: Rule) -> ConfigDict:
    """A model's configuration with its rules in CEL, which the API server checks at apply."""
    return ConfigDict(json_schema_extra={"x-kubernetes-validations": [{"rule": rule, "message": message}, *more]})


# The base of every part of a resource: immutable, and in camel case in JSON.
class Model(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, frozen=True, allow_inf_nan=False)

    def to_manifest(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)
