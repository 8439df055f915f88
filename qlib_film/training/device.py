"""Selection of the device and the numerical precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from qlib_film.errors import InputError
from qlib_film.nn.precision import has_tf32


@dataclass(frozen=True)
class Device:
    """`precision` is bf16, fp32, or tf32, which trains with TF32 matrix products and scores in fp32."""

    device: torch.device
    precision: str

    @classmethod
    def pick(cls, name: str = "auto", precision: str = "auto") -> "Device":
        try:
            device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
        except RuntimeError:
            device = None
        if device is None or device.type not in ("cpu", "cuda"):
            raise InputError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
        if device.type == "cuda" and (device.index or 0) >= (gpu_count := torch.cuda.device_count()):
            raise InputError(f"device={name!r} is not available: torch finds {gpu_count} GPUs. Use auto.")
        return cls(device, _select_fastest_precision(device) if precision == "auto" else precision)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self) -> torch.autocast:
        # Torch's cache of cast weights is not safe to share between threads, or to capture in a CUDA graph.
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16", cache_enabled=False)

    @contextmanager
    def use_matmul_precision(self, *, is_training: bool) -> Iterator[None]:
        """Set torch's process-wide TF32 flags for the block. Backward passes need them too."""
        if not self.is_cuda:
            yield
            return
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        previous = matmul.allow_tf32, cudnn.allow_tf32
        matmul.allow_tf32 = cudnn.allow_tf32 = is_training and self.precision != "fp32"
        try:
            yield
        finally:
            matmul.allow_tf32, cudnn.allow_tf32 = previous

    def __str__(self) -> str:
        detail = torch.cuda.get_device_name(self.device) if self.is_cuda else f"{torch.get_num_threads()} threads"
        return f"{self.device} ({detail}, {self.precision})"


def _select_fastest_precision(device: torch.device) -> str:
    """On a GPU, autocast's extra kernel launches cost more than bf16 saves. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return "tf32" if has_tf32(device) else "fp32"
    capabilities = torch.cpu.get_capabilities()
    return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"
