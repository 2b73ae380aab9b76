"""The field types and the base model that request bodies share."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator


def check_unicode(text: str) -> str:
    """Refuses lone surrogates, which JSON escapes can produce and UTF-8 cannot encode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"character {error.start} is a lone surrogate, which is not text") from None
    return text


Text = Annotated[str, AfterValidator(check_unicode)]
TokenLimit = Annotated[int, Field(ge=1, lt=2**31)]


class StrictModel(BaseModel):
    """An object in a request body. Types are never coerced, and a null counts as an absent field."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be an object")
        return {key: value for key, value in data.items() if value is not None}
