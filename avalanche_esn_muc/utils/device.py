"""Selection of the device and the floating-point precision."""

from typing import Literal, get_args

import torch

Precision = Literal["auto", "float32", "bfloat16"]

_CPU_CAPABILITIES = dict(torch.cpu.get_capabilities())


def choose_device(device: str | torch.device | None = None) -> torch.device:
    """Validate and return `device`. If it is None, return the available accelerator (CUDA or MPS), or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        return accelerator or torch.device("cpu")
    try:
        parsed_device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"{device!r} is not a device; expected a name such as 'cpu', 'cuda' or 'mps'") from None
    if parsed_device.type != "cpu" and (accelerator is None or accelerator.type != parsed_device.type):
        raise ValueError(f"this machine has no {parsed_device.type} device")
    return parsed_device


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 faster than float32. Emulation and Intel CPUs without AMX do not."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type != "cpu":
        return False
    is_intel = "Intel" in _CPU_CAPABILITIES.get("cpu_name", "")
    return bool(_CPU_CAPABILITIES.get("amx_bf16") or (_CPU_CAPABILITIES.get("avx512_bf16") and not is_intel))


def choose_precision(precision: Precision, device: torch.device) -> Precision:
    """Validate `precision`, and resolve "auto" to the faster precision on `device`."""
    if precision not in get_args(Precision):
        raise ValueError(f"precision must be one of {get_args(Precision)}, got {precision!r}")
    if precision == "auto":
        return "bfloat16" if has_fast_bfloat16(device) else "float32"
    return precision


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the dtype of `precision` on `device`."""
    return torch.bfloat16 if choose_precision(precision, device) == "bfloat16" else torch.float32


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    """Return a context in which matrix products on `device` run at `precision`."""
    enabled = choose_precision(precision, device) == "bfloat16"
    return torch.autocast(device.type, dtype=torch.bfloat16, enabled=enabled)


def copy_to_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy `values` to `device`, without waiting for the kernels that are queued on a CUDA device.

    CUDA stages pageable memory before the call returns. MPS would read it later, when it may have been freed.
    """
    return values.to(device, non_blocking=device.type != "mps")
