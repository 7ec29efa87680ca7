"""Finds the costs, none below 0, that best explain some measured times. Outliers count for little."""

import math
from collections.abc import Sequence
from operator import mul
from statistics import median

_ROUNDS = 5
_MOST_SWEEPS = 400
_LEAST_NOISE = 0.02
_LEAST_SECONDS = 0.005  # No time is measured more exactly than a share of this.

Row = Sequence[float]


def solve(rows: Sequence[Row], seconds: Sequence[float], guess: Sequence[float]) -> list[float]:
    """Each row has the amounts of work that took so many seconds. An error counts as a share of those.

    Without a guess to judge them by, a few rows that overstate their work would pull its cost to 0.
    """
    columns, costs = list(zip(*rows, strict=True)), list(guess)
    for _ in range(_ROUNDS):
        predicted = predict(rows, costs)
        errors = list(map(error, predicted, seconds))
        noise = max(3 * median(map(abs, errors)), _LEAST_NOISE)
        # Dividing by the measured time alone would favour the short ones, and so bias all costs down.
        weights = [
            1 / ((ours + _LEAST_SECONDS) * (theirs + _LEAST_SECONDS) * (1 + (each / noise) ** 2))
            for ours, theirs, each in zip(predicted, seconds, errors, strict=True)
        ]
        _least_squares(columns, seconds, weights, costs)
    return costs


def predict(rows: Sequence[Row], costs: Sequence[float]) -> list[float]:
    return [sum(map(mul, row, costs)) for row in rows]


def error(predicted: float, measured: float) -> float:
    return math.log((predicted + _LEAST_SECONDS) / (measured + _LEAST_SECONDS))


def misfits(predicted: Sequence[float], measured: Sequence[float]) -> list[float]:
    """An error of a tenth counts about 1, and one of a factor of ten only 6."""
    return [math.log1p((each / 0.1) ** 2) for each in map(error, predicted, measured)]


def _least_squares(columns: Sequence[Row], targets: Row, weights: Row, costs: list[float]) -> None:
    """Improves `costs` by coordinate descent on the normal equations."""
    weighted = [list(map(mul, column, weights)) for column in columns]
    products = [[sum(map(mul, one, other)) for other in columns] for one in weighted]
    goals = [sum(map(mul, column, targets)) for column in weighted]
    for _ in range(_MOST_SWEEPS):
        before = list(costs)
        for index, (row, goal) in enumerate(zip(products, goals, strict=True)):
            if row[index]:
                costs[index] = max(costs[index] + (goal - sum(map(mul, row, costs))) / row[index], 0.0)
        if all(math.isclose(old, new, rel_tol=1e-3) for old, new in zip(before, costs, strict=True)):
            return
