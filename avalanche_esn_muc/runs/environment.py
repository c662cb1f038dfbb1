"""The software versions, hardware and memory use that are recorded with a result."""

import platform
import sys
from importlib.metadata import version
from typing import Any

import psutil
import torch

from avalanche_esn_muc import __version__
from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.device import Precision, choose_precision


def get_versions() -> dict[str, str]:
    """Return the versions of this package, Python and the main dependencies, by name."""
    library_versions = {name: version(name) for name in ("avalanche-lib", "torch", "torchvision", "timm")}
    return {"avalanche-esn-muc": __version__, "python": platform.python_version(), **library_versions}


def describe_hardware(device: torch.device, precision: Precision) -> dict[str, Any]:
    """Return the properties of the host and of `device`, and the value that `precision` resolves to on it."""
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu": torch.cpu.get_capabilities().get("cpu_name", platform.machine()),
        "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": psutil.cpu_count(),
        "threads": torch.get_num_threads(),
        "processes": distributed.get_world_size(),
        "memory_bytes": psutil.virtual_memory().total,
        "precision": choose_precision(precision, device),
    }


def get_peak_memory_bytes() -> int:
    """Return the peak resident set size of this process, in bytes."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
