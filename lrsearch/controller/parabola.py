"""The best rate between those that were tried."""

import math
from collections.abc import Mapping


def lowest_point(losses: Mapping[float, float]) -> float:
    """The rate at the bottom of a parabola through the best rate and its two nearest neighbours.

    `losses` are by rate, and finite. The answer lies beyond them if the best is at an edge, and is
    0 or infinite if the loss does not level off there. With fewer than three it is the best rate.
    """
    points = sorted(losses.items())
    best = min(range(len(points)), key=lambda index: points[index][1])
    if len(points) < 3:
        return points[best][0]
    centre = min(max(best, 1), len(points) - 2)
    (left, a), (middle, b), (right, c) = (
        (math.log(rate), loss) for rate, loss in points[centre - 1 : centre + 2]
    )
    falling, rising = (a - b) / (middle - left), (c - b) / (right - middle)
    if falling + rising <= 0:
        return points[best][0] if a == c else 0.0 if a < c else math.inf
    # The slope is known halfway to each neighbour, and changes evenly.
    bottom = (left + middle) / 2 + (right - left) / 2 * falling / (falling + rising)
    return math.exp(min(bottom, 700))
