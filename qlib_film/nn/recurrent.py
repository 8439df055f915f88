"""Torch's GRU and LSTM layers, run by Numba on a CPU and by Triton or cuDNN on a GPU."""

from torch import Tensor, nn

from qlib_film.nn.precision import can_use_triton, disable_autocast

# What the widest LSTM's backward kernel needs in fp32. An H100 has 227 KiB per block, and a GeForce 99 KiB.
_TRITON_SHARED_MEMORY = 192 << 10


def compute_states(layer: nn.GRU | nn.LSTM, x: Tensor, last: int) -> Tensor:
    """Map (steps, features, stocks) to the states of the `last` steps, (last, hidden, stocks), always in float32.

    Under autocast cuDNN would use float16 whatever dtype was requested, and its gradients would underflow.
    """
    with disable_autocast(x):
        x = x.float()
        if not x.is_cuda:
            from qlib_film.nn.kernels import recurrent_cpu

            return recurrent_cpu.compute_states(layer, x, last)
        if can_use_triton(x, layer.hidden_size, _TRITON_SHARED_MEMORY):
            from qlib_film.nn.kernels import recurrent_cuda

            return recurrent_cuda.compute_states(layer, x, last)
        return layer(x.mT)[0][-last:].mT


class GRU(nn.Module):
    """One layer, from (stocks, steps, features) to the last state (stocks, hidden)."""

    def __init__(self, n_features: int, hidden: int) -> None:
        super().__init__()
        self.cell = nn.GRU(n_features, hidden)

    def forward(self, windows: Tensor) -> Tensor:
        return compute_states(self.cell, windows.permute(1, 2, 0), last=1).squeeze(0).T.contiguous()
