"""The rules that all input from clients is read by."""

import json
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from router.protocol.errors import InvalidRequest

MAX_REQUEST_BYTES = 32 * 2**20
MAX_NESTING = 64
MAX_VALUES = 2**21
"""Parsing holds the GIL, which stalls every stream, and its time goes by values, not bytes."""
MAX_FIELDS = 256


class Schema(BaseModel):
    """Nothing is coerced or passed over, and null means absent."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, fields: object) -> object:
        if isinstance(fields, dict):
            if len(fields) > MAX_FIELDS:  # pydantic would describe each one that it doesn't know.
                raise ValueError(f"has more than {MAX_FIELDS} fields")
            return {
                name: _int_if_whole(value) for name, value in fields.items() if value is not None
            }
        return fields

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
        field = ".".join(map(str, first["loc"])) or "body"
        if first["type"] == "extra_forbidden":
            raise InvalidRequest(field, "this field isn't supported")
        if first["type"] == "model_type":  # pydantic's own message would name our class.
            raise InvalidRequest(field, "must be an object")
        raise InvalidRequest(field, first["msg"].removeprefix("Value error, "))


def _int_if_whole(value: object) -> object:
    """JSON has one kind of number, and some clients write every one with a point."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds a lone surrogate, which isn't a character") from None
    return text


def read_json(text: str | bytes) -> Any:
    """Raises ValueError."""
    # One of these comes before each value. Those in strings count too: no context holds so many.
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if len(data) > MAX_VALUES and sum(map(data.count, b",[{")) > MAX_VALUES:
        raise ValueError(f"has more than {MAX_VALUES} values, counted by commas and brackets")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(f"is nested more than {MAX_NESTING} levels deep") from None
    except ValueError as error:
        raise ValueError(f"isn't valid JSON: {error}") from None


def check_object(value: Any) -> dict[str, Any]:
    """For what a client is free to shape. It may come as JSON text. Raises ValueError."""
    if isinstance(value, str):
        value = read_json(value)
    if not isinstance(value, dict):
        raise ValueError("must be a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise ValueError(f"is nested more than {MAX_NESTING} levels deep")
    _encodable(json.dumps(value, ensure_ascii=False, allow_nan=False))
    return value


Text = Annotated[str, AfterValidator(_encodable)]
JsonObject = Annotated[Any, AfterValidator(check_object)]
