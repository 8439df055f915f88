"""The dtype and the CUDA kernels that custom layers use."""

import os
import shutil
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

# The Triton kernels hold a layer's whole weight matrices on chip.
MAX_TRITON_WIDTH = 64


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def disable_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type, enabled=False)


@cache
def has_tf32(device: torch.device) -> bool:
    """Return whether `device` is a GPU with TF32 and bf16 units: Ampere or later."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def is_fast_cuda_enabled(device: torch.device) -> bool:
    """Return whether to use CUDA graphs and Triton kernels. QLIB_FILM_FAST_CUDA=0 disables both."""
    return device.type == "cuda" and os.environ.get("QLIB_FILM_FAST_CUDA") != "0"


@cache
def _can_run_triton(device: torch.device) -> bool:
    """Triton is absent from torch's Windows builds, and compiles its launchers with the system's C compiler."""
    has_compiler = "CC" in os.environ or any(map(shutil.which, ("gcc", "clang")))
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return has_tf32(device) and not torch.version.hip and has_compiler and has_headers and bool(find_spec("triton"))


def can_use_triton(tensor: Tensor, width: int, shared_memory: int = 0) -> bool:
    """Return whether a Triton kernel that needs `shared_memory` bytes supports `tensor` and a layer of `width`."""
    is_supported = tensor.dtype == torch.float32 and width <= MAX_TRITON_WIDTH
    if not (is_fast_cuda_enabled(tensor.device) and is_supported and _can_run_triton(tensor.device)):
        return False
    properties = torch.cuda.get_device_properties(tensor.device)
    return getattr(properties, "shared_memory_per_block_optin", 0) >= shared_memory
