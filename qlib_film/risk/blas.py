"""Run BLAS on one thread. On matrices this small, more threads stall on a busy machine and can change the rounding."""

from contextlib import AbstractContextManager
from functools import cache

from threadpoolctl import ThreadpoolController


@cache
def _get_controller() -> ThreadpoolController:
    """Finding the loaded libraries takes longer than a forecast, so it is done once."""
    return ThreadpoolController()


def limit_blas_threads() -> AbstractContextManager[object]:
    return _get_controller().limit(limits=1, user_api="blas")
