"""Compile-time arguments that the Triton kernels share."""

import torch
import triton


def get_dot_precision() -> str:
    """Follow torch's matrix precision. Three TF32 products together have the accuracy of float32."""
    return "tf32" if torch.backends.cuda.matmul.allow_tf32 else "tf32x3"


def compute_tile_width(width: int) -> int:
    """`tl.dot` needs each side to be a power of two, and at least 16."""
    return max(triton.next_power_of_2(width), 16)
