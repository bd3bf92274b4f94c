"""Small charts as inline SVG, so that a report needs no script or network to show them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle

from markupsafe import Markup

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777", "#000000")

Line = list[tuple[float, float]]

_WIDTH = 520
_HEIGHT = 230
# The edges of the plot inside the picture.
_LEFT = 46
_RIGHT = _WIDTH - 14
_TOP = 10
_BOTTOM = _HEIGHT - 34
_MOST_GAPS = 5
_MOST_DOTS = 19

_TEXT = Markup('<text x="{}" y="{}" text-anchor="{}">{}</text>')


@dataclass(frozen=True)
class _Axes:
    """Both start at 0."""

    largest_x: float
    largest_y: float

    def x(self, value: float) -> float:
        return round(_LEFT + value / self.largest_x * (_RIGHT - _LEFT), 1)

    def y(self, value: float) -> float:
        return round(_BOTTOM - value / self.largest_y * (_BOTTOM - _TOP), 1)


def line_chart(lines: Mapping[str, Line], x_label: str, top: float | None = None) -> Markup:
    """The chart and its legend. The y axis ends at `top`, or else at the first tick above the highest point."""
    points = [point for line in lines.values() for point in line]
    highest = top or max((y for _, y in points if math.isfinite(y)), default=0) or 1
    gap = _round_gap(highest)
    axes = _Axes(max(x for x, _ in points) or 1, math.ceil(round(highest / gap, 6)) * gap)
    shapes = _grid(axes, x_label, gap)
    legend = []
    for (name, line), colour in zip(lines.items(), cycle(COLOURS)):
        shapes += _line(axes, line, colour)
        legend.append(Markup('<span><i style="background:{}"></i>{}</span>').format(colour, name))
    figure = Markup('<svg viewBox="0 0 {} {}" role="img">{}</svg><p class="legend">{}</p>')
    return figure.format(_WIDTH, _HEIGHT, Markup().join(shapes), Markup(" ").join(legend))


def _round_gap(largest: float) -> float:
    """Between the ticks of an axis: 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(largest / _MOST_GAPS))
    return next(factor * power for factor in (1, 2, 5, 10) if round(largest / (factor * power), 6) <= _MOST_GAPS)


def _grid(axes: _Axes, x_label: str, y_gap: float) -> list[Markup]:
    shapes = [_TEXT.format(_WIDTH / 2, _HEIGHT - 2, "middle", x_label)]
    for value in (y_gap * count for count in range(round(axes.largest_y / y_gap) + 1)):
        shapes.append(Markup('<path d="M{} {}H{}" class="grid"/>').format(_LEFT, axes.y(value), _RIGHT))
        shapes.append(_TEXT.format(_LEFT - 6, axes.y(value) + 4, "end", f"{value:.3g}"))
    for whole in range(0, int(axes.largest_x) + 1, math.ceil(_round_gap(axes.largest_x))):
        shapes.append(_TEXT.format(axes.x(whole), _HEIGHT - 18, "middle", whole))
    return shapes


def _line(axes: _Axes, line: Line, colour: str) -> list[Markup]:
    placed = [(axes.x(x), axes.y(y)) for x, y in line]
    path = " ".join(f"{x},{y}" for x, y in placed)
    shapes = [Markup('<polyline points="{}" fill="none" stroke="{}" stroke-width="2"/>').format(path, colour)]
    if len(line) <= _MOST_DOTS:
        shapes += [Markup('<circle cx="{}" cy="{}" r="3" fill="{}"/>').format(x, y, colour) for x, y in placed]
    return shapes
