"""The trainer of every model, with its CPU and CUDA back ends. It does not import Qlib."""
