"""The TCN's residual block."""

from torch import Tensor, nn

from qlib_film.nn.kernels.convolution import KERNEL_SIZE, ResidualConvolution
from qlib_film.nn.precision import can_use_triton, get_compute_dtype


class CausalBlock(nn.Module):
    """Equation 22, from (steps, stocks, inputs) to (steps, stocks, outputs)."""

    def __init__(self, inputs: int, outputs: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, KERNEL_SIZE, dilation=dilation)
        self.shortcut = nn.Linear(inputs, outputs) if inputs != outputs else None
        self.dropout, self.max_lag = dropout, (KERNEL_SIZE - 1) * dilation

    def forward(self, x: Tensor) -> Tensor:
        steps, stocks, _ = x.shape
        rows = x.to(get_compute_dtype(x)).reshape(steps * stocks, -1)
        shortcut = self.shortcut(rows) if self.shortcut else None
        shift, rate = self.conv.dilation[0] * stocks, self.dropout if self.training else 0.0
        convolve = ResidualConvolution.apply
        if can_use_triton(rows, max(self.conv.in_channels, self.conv.out_channels)):
            from qlib_film.nn.kernels.convolution_cuda import FusedResidualConvolution

            convolve = FusedResidualConvolution.apply
        return convolve(rows, shortcut, self.conv.weight, self.conv.bias, shift, rate).view(steps, stocks, -1)
