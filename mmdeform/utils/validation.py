"""Argument checks that several packages share."""

import numbers

from ..errors import UserError


def require_integer(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    """Return `value` as an `int`, after checking that it is from `minimum` to `maximum`.

    Raise `UserError` for any other value. `name` is the flag or parameter that the message refers
    to, such as "--epochs".
    """
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        integer = int(value)
        if integer >= minimum and (maximum is None or integer <= maximum):
            return integer
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise UserError(f"{name} must be an integer {bounds}, got {value!r}")
