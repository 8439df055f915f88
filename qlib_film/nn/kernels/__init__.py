"""Fast paths for the recurrent layers and the TCN block. The `_cuda` modules import Triton."""
