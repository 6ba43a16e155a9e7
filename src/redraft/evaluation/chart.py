"""Where the report's chart puts each thing.

Across, places are in percent of the plot's width, and down, in pixels. So the page can stretch the plot to
any screen or paper while its text keeps its size.
"""

import math
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from redraft.evaluation.comparison import Curve, point

HEIGHT = 320
LINE, LETTER, GAP = 17, 7.5, 8  # a label's height, its letters' width and its distance from its point
# The narrowest plots on which labels are written out, and on which they are only the settings' numbers.
WIDE, NARROW = 560, 260
Box = tuple[float, float, float, float]  # left, right, top, bottom


class Point(NamedTuple):
    number: int
    curve: int
    swept: str
    x: float
    y: float
    low: float
    high: float


class Label(NamedTuple):
    point: Point
    text: str
    side: int  # 1 to the right of its point, -1 to the left
    y: float


class Chart(NamedTuple):
    height: int
    across: list[tuple[float, float]]  # (place, value) of each tick
    down: list[tuple[float, float]]
    lines: list[list[Point]]
    labels: dict[str, list[Label]]  # for wide and for narrow screens


def lay_out(curves: Sequence[Curve]) -> Chart:
    runs = [run for curve in curves for run in curve.runs]
    speeds = _ticks(0, 1.05 * max(point(run)[0] for run in runs) or 1)
    bounds = [round(bound, 6) for run in runs for bound in run["metrics"]["interval"]]
    accuracies = _ticks(min(bounds), max(bounds))

    def across(speed: float) -> float:
        return round(100 * speed / speeds[-1], 2)

    def down(accuracy: float) -> float:
        return round(HEIGHT * (accuracies[-1] - accuracy) / (accuracies[-1] - accuracies[0]), 1)

    numbers, lines = count(1), []
    for index, curve in enumerate(curves):
        line = []
        for run in curve.runs:
            (speed, accuracy), (low, high) = point(run), run["metrics"]["interval"]
            place = across(speed), down(accuracy), down(low), down(high)
            line.append(Point(next(numbers), index, curve.swept(run), *place))
        lines.append(sorted(line, key=lambda each: each.x))
    points = [each for line in lines for each in line]
    labels = {
        "wide": _place(points, [f"{each.number}: {each.swept}" for each in points], WIDE),
        "narrow": _place(points, [str(each.number) for each in points], NARROW),
    }
    ticks = [(across(tick), tick) for tick in speeds], [(down(tick), tick) for tick in accuracies]
    return Chart(HEIGHT, *ticks, lines, labels)


def _ticks(low: float, high: float) -> list[float]:
    """About five round values that enclose the range."""
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(each * power for each in (1, 2, 5, 10) if (high - low) / (each * power) <= 6)
    return [round(n * step, 6) for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _place(points: Sequence[Point], texts: Sequence[str], width: int) -> list[Label]:
    """Each label takes the nearest place that is free of points and of the labels before it."""
    taken: list[Box] = [
        (each.x * width / 100 - 5, each.x * width / 100 + 5, each.y - 5, each.y + 5) for each in points
    ]
    labels = []
    for each, text in zip(points, texts, strict=True):
        start, length = each.x * width / 100, len(text) * LETTER
        places = []
        for rows in sorted(range(-HEIGHT // LINE, HEIGHT // LINE), key=lambda rows: abs(rows + 0.5)):
            y = each.y + (rows + 0.5) * LINE
            for side in (1, -1):
                left, right = sorted((start + side * GAP, start + side * (GAP + length)))
                if left >= 0 and right <= width + GAP and -LINE <= y <= HEIGHT - LINE / 2:
                    places.append((Label(each, text, side, y), (left, right, y - LINE / 2, y + LINE / 2)))
        if not places:  # too long to fit on either side
            labels += _place([each], [str(each.number)], width)
            continue
        label, box = next(
            (place for place in places if not any(_meet(place[1], b) for b in taken)), places[0]
        )
        labels.append(label)
        taken.append(box)
    return labels


def _meet(one: Box, other: Box) -> bool:
    return one[0] < other[1] and other[0] < one[1] and one[2] < other[3] and other[2] < one[3]
