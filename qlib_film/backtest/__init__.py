"""The A-share exchange, the strategies, and the planning of orders for backtests and live accounts."""

from qlib_film.qlib_adapter import import_gym_quietly

import_gym_quietly()
