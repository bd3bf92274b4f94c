"""Small charts as inline SVG, so that a report needs no script or network to show them."""

from collections.abc import Mapping, Sequence

from markupsafe import Markup

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777", "#000000")
_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 520, 230, 46, 34


def line_chart(series: Mapping[str, Sequence[tuple[float, float]]], x_label: str, top: float | None = None) -> Markup:
    points = [point for line in series.values() for point in line]
    right, top = max(x for x, _ in points) or 1, top or max(y for _, y in points) or 1

    def place(x: float, y: float) -> tuple[float, float]:
        return round(_LEFT + x / right * (_WIDTH - _LEFT - 14), 1), round(
            10 + (1 - y / top) * (_HEIGHT - _BOTTOM - 10), 1
        )

    parts = [Markup('<text x="{}" y="{}" text-anchor="middle">{}</text>').format(_WIDTH / 2, _HEIGHT - 2, x_label)]
    for tick in range(5):
        _, y = place(0, top * tick / 4)
        parts.append(Markup('<path d="M{} {}H{}" class="grid"/>').format(_LEFT, y, _WIDTH - 14))
        parts.append(
            Markup('<text x="{}" y="{}" text-anchor="end">{:.3g}</text>').format(_LEFT - 6, y + 4, top * tick / 4)
        )
    for value in sorted({round(right * tick / 4) for tick in range(5)}):
        parts.append(
            Markup('<text x="{}" y="{}" text-anchor="middle">{}</text>').format(place(value, 0)[0], _HEIGHT - 18, value)
        )
    legend = []
    for number, (name, line) in enumerate(series.items()):
        colour, placed = COLOURS[number % len(COLOURS)], [place(*point) for point in line]
        path = " ".join(f"{x},{y}" for x, y in placed)
        parts.append(Markup('<polyline points="{}" fill="none" stroke="{}" stroke-width="2"/>').format(path, colour))
        parts += [
            Markup('<circle cx="{}" cy="{}" r="3" fill="{}"/>').format(x, y, colour)
            for x, y in placed
            if len(line) < 20
        ]
        legend.append(Markup('<span><i style="background:{}"></i>{}</span>').format(colour, name))
    return Markup('<svg viewBox="0 0 {} {}" role="img">{}</svg><p class="legend">{}</p>').format(
        _WIDTH, _HEIGHT, Markup().join(parts), Markup(" ").join(legend)
    )
