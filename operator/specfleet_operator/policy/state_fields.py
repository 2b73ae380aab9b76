"""The base model and the field types of the stored state."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationInfo

from specfleet_api.fields import Model

_CLOCK_SKEW_S = 600
"""How far the clock of the operator that stored a time may be ahead of ours."""


def _not_in_the_future(time: float, info: ValidationInfo) -> float:
    """A delay that is counted from such a time would never run out. The context is the present time, if known."""
    if info.context is not None and time > info.context + _CLOCK_SKEW_S:
        raise ValueError("it is in the future")
    return time


Amount = Annotated[float, Field(ge=0, le=1e15)]
Time = Annotated[Amount, AfterValidator(_not_in_the_future)]
Digest = Annotated[str, Field(pattern=r"^([0-9a-f]{16})?$")]
"""One that is copied into a child, where other text might be refused."""


class StateModel(Model):
    """An immutable part of the stored state."""

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        assert changes.keys() <= type(self).model_fields.keys()
        return self.model_copy(update=changes)
