"""Errors whose message is meant for the user, without a traceback."""

import difflib
from collections.abc import Iterable


class JaxhpoError(ValueError):
    """Bad input, or a search that cannot give a result."""


class NoResultError(JaxhpoError, TypeError):
    """No trial has a result. As a fit may raise either, it is a `ValueError` and a `TypeError`."""


def create_unknown_name_error(
    kind: str, name: object, valid_names: Iterable[object]
) -> JaxhpoError:
    """Return the error for an unknown `name` of `kind`, suggesting one of `valid_names`."""
    names = [str(candidate) for candidate in valid_names]
    if matches := difflib.get_close_matches(str(name), names, n=1):
        return JaxhpoError(f"Unknown {kind} {name!r}. Did you mean {matches[0]!r}?")
    suffix = ", ..." if len(names) > 12 else ""
    return JaxhpoError(f"Unknown {kind} {name!r}. Choose from: {', '.join(names[:12])}{suffix}")


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, which is plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def require_count(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> None:
    """Raise `JaxhpoError` unless `value` is an integer from `minimum` to `maximum`."""
    is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_integer or value < minimum or (maximum is not None and value > maximum):  # type: ignore[operator]
        bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise JaxhpoError(f"{name} must be a whole number {bounds}, got {value!r}.")


def require_format(path: object, version: int, max_version: int) -> None:
    """Raise `JaxhpoError` if the format `version` of `path` exceeds `max_version`."""
    if version > max_version:
        raise JaxhpoError(f"{path} has format {version}, from a newer jaxhpo: upgrade to read it.")
