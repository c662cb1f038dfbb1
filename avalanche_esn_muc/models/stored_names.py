"""Python attributes whose names are independent of their `state_dict` keys, which are part of the file format."""

from typing import Any


def stored_as(stored_name: str) -> Any:
    """Return a read-only property for the buffer, parameter or submodule that is registered as `stored_name`."""
    return property(lambda module: getattr(module, stored_name), doc=f"Stored as `{stored_name}`.")
