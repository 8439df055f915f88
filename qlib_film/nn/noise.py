"""Noise and dropout from a thread-local generator, so that seeds train concurrently and reproducibly."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

_thread = threading.local()
_SAME_WIDTH_INTEGER = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@contextmanager
def use_generator(generator: np.random.Generator) -> Iterator[None]:
    """Within this block, the calling thread's noise on the CPU comes from `generator`."""
    _thread.generator = generator
    try:
        yield
    finally:
        _thread.generator = None


def _get_generator() -> np.random.Generator:
    return getattr(_thread, "generator", None) or np.random.default_rng(int(torch.randint(1 << 62, ())))


def sample_normal_like(tensor: Tensor) -> Tensor:
    if tensor.device.type != "cpu":
        return torch.randn_like(tensor)
    return torch.from_numpy(_get_generator().standard_normal(tuple(tensor.shape), np.float32)).to(tensor.dtype)


def _quantise_rate(rate: float) -> int:
    """Return `rate` in 256ths, so that a mask costs one random byte per element."""
    return min(round(rate * 256), 255)


def compute_keep_scale(rate: float) -> float:
    return 256 / (256 - _quantise_rate(rate))


def sample_keep_mask(like: Tensor, rate: float) -> Tensor:
    """Return a uint8 tensor shaped as `like`, in which each element is 0 with probability `rate` and else 1."""
    if like.device.type != "cpu":
        return (torch.rand_like(like, dtype=torch.float32) >= _quantise_rate(rate) / 256).view(torch.uint8)
    random_bytes = _get_generator().bit_generator.random_raw(-(-like.numel() // 8)).view(np.uint8)[: like.numel()]
    return torch.from_numpy((random_bytes >= _quantise_rate(rate)).view(np.uint8)).view(like.shape)


def apply_relu_dropout_(values: Tensor, rate: float) -> None:
    """Apply ReLU and unscaled dropout in place.

    A float is negative exactly when its bits are a negative integer, and integer kernels are several times faster
    than bf16 ones on a CPU.
    """
    bits = values.view(_SAME_WIDTH_INTEGER[values.element_size()]).clamp_min_(0)
    if rate:
        bits.mul_(sample_keep_mask(values, rate).to(bits.dtype))


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self.rate):
            return values
        if values.is_cuda:
            return nn.functional.dropout(values, _quantise_rate(self.rate) / 256)
        return values * sample_keep_mask(values, self.rate).to(values.dtype).mul_(compute_keep_scale(self.rate))
