"""Atomically written safetensors files with JSON metadata and a checksum."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from avalanche_esn_muc.utils.files import write_atomically
from avalanche_esn_muc.utils.hashing import hash_tensors

# Keys of the safetensors header. They are part of the file format.
METADATA_KEY, CHECKSUM_KEY = "note", "checksum"


def compute_checksum(tensors: Mapping[str, Tensor], metadata_json: str = "") -> str:
    """Return a hash of the names and values of `tensors`, and of `metadata_json`."""
    names = sorted(tensors)
    return hash_tensors(*(tensors[name] for name in names), context=f"{names}{metadata_json}")


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Any = None) -> None:
    """Write `tensors`, which may be on any device, and JSON-serializable `metadata` to `path`."""
    host_tensors = {name: value.detach().to("cpu", non_blocking=True) for name, value in tensors.items()}
    for device in {value.device for value in tensors.values() if not value.is_cpu}:
        torch.accelerator.synchronize(device)
    copies = {name: value.clone(memory_format=torch.contiguous_format) for name, value in host_tensors.items()}
    metadata_json = json.dumps(metadata)
    header = {METADATA_KEY: metadata_json, CHECKSUM_KEY: compute_checksum(copies, metadata_json)}
    write_atomically(path, safetensors.torch.save(copies, header))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """Return the tensors and the metadata that `write_tensors` wrote to `path`.

    Raises:
        ValueError: If the file is corrupt.
    """
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            header = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is corrupt ({error})") from error
    if header.get(CHECKSUM_KEY) != compute_checksum(tensors, header.get(METADATA_KEY, "")):
        raise ValueError(f"{path} is corrupt (checksum mismatch)")
    return tensors, json.loads(header[METADATA_KEY])


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with each name changed to `prefix/name`."""
    return {f"{prefix}/{name}": value for name, value in tensors.items()}


def strip_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that are named `prefix/name`, keyed by `name`."""
    start = f"{prefix}/"
    return {name.removeprefix(start): value for name, value in tensors.items() if name.startswith(start)}
