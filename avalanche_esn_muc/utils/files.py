"""Atomic file writes, versioned JSON files and path checks."""

import json
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def write_atomically(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Write `content` to a temporary file and rename it to `path`, so that an interruption leaves no partial file.

    Args:
        path: The destination. Missing parent directories are created.
        content: The bytes to write.
        durable: Whether to call `fsync` before renaming, which protects against power loss.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_directory(path: Path, role: str, alternatives: Sequence[str] = ()) -> None:
    """Raise a `ValueError` unless `path` is a directory or one of the names in `alternatives`."""
    if path.is_dir() or str(path) in alternatives:
        return
    if path.exists():
        raise ValueError(f"{path} is a file, but the {role} directory is required; if it is an archive, extract it")
    suffix = f" and is not one of {', '.join(alternatives)}" if alternatives else ""
    raise ValueError(f"the {role} directory {path} does not exist{suffix}")


def write_json(path: Path, content: Any) -> None:
    """Write `content` atomically as strict JSON."""
    write_atomically(path, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")


def read_json(path: Path, max_format_version: int) -> dict[str, Any]:
    """Read a JSON object that has a `format_version` key.

    Raises:
        ValueError: If the file is corrupt, or its version exceeds `max_format_version`.
    """
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is corrupt ({error})") from error
    if version > max_format_version:
        raise ValueError(f"{path} has format version {version}; upgrade avalanche-esn-muc to open it")
    return content
