"""Checking what every action has, before anything is planned."""

import math

from executor.model.errors import InputError
from executor.policy.schema import Limits


def encoded(text: str, what: str, errors: str = "surrogateescape") -> bytes:
    try:
        return text.encode(errors=errors)
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid Unicode at character {error.start}.") from error


def check_text(text: object, limits: Limits, errors: str = "surrogateescape") -> None:
    if not isinstance(text, str):
        raise InputError(f"the text to run must be a str, not {type(text).__name__}.")
    if len(text) > limits.text_bytes or len(encoded(text, "the text", errors)) > limits.text_bytes:
        raise InputError(f"the text is longer than {limits.text_bytes:,} bytes (limits.text_bytes).")
    if "\0" in text:
        raise InputError(f"the text has a NUL at character {text.index(chr(0))}, which cannot be run.")


def checked_timeout(timeout: object, limits: Limits) -> float:
    if timeout is None:
        return limits.seconds
    if not isinstance(timeout, int | float) or math.isnan(timeout) or timeout <= 0:
        raise InputError(f"the timeout must be a positive number of seconds, not {timeout!r}.")
    if timeout > limits.seconds:
        raise InputError(
            f"a timeout of {timeout:g} s is past the policy's {limits.seconds:g} s (limits.seconds)."
        )
    return timeout
