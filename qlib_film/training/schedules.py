"""Learning rate as a fraction of its peak, by the fraction of training done. FiLM paper, section 4.2.2."""

import math

FLOOR, WARM_UP, WARM_UP_START = 0.01, 0.1, 0.1


def compute_cosine_rate(progress: float) -> float:
    return FLOOR + (1 - FLOOR) * (1 + math.cos(math.pi * progress)) / 2


def compute_one_cycle_rate(progress: float) -> float:
    if progress < WARM_UP:
        return WARM_UP_START + (1 - WARM_UP_START) * progress / WARM_UP
    return compute_cosine_rate((progress - WARM_UP) / (1 - WARM_UP))


SCHEDULES = {"cosine": compute_cosine_rate, "one_cycle": compute_one_cycle_rate, "constant": lambda progress: 1.0}
