"""The field types that groups and graphs share."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from commutant_compiler.errors import SpecError

MAX_POINTS = 2**20


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected an integer")
    return value


# Not strict, so that NumPy's integers pass.
Point = Annotated[int, BeforeValidator(_reject_boolean)]
Size = Annotated[int, Field(ge=1, le=MAX_POINTS), BeforeValidator(_reject_boolean)]


def validate_field(annotation: Any, value: object, name: str) -> Any:
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        # Every member of a union fails; report the error with the longest path.
        details = max(error.errors(), key=lambda details: len(details["loc"]))
        # After the key, the steps that are not numbers are pydantic's names for those members.
        steps = [step for index, step in enumerate(details["loc"]) if index == 0 or isinstance(step, int)]
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
        if details["type"] == "extra_forbidden":
            keys = ", ".join(annotation.model_fields)
            raise SpecError(f"{name}{path} is not a known key", f"The keys are {keys}.") from None
        message = details["msg"].removeprefix("Value error, ")
        raise SpecError(
            f"{name}{path} cannot be {details['input']!r:.80}", f"{message[0].upper()}{message[1:]}."
        ) from None
