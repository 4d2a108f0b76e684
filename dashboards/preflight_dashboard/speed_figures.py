"""Charts of benchmark figures, as plotly.js takes them."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

from preflight.model.comparisons import Straggler
from preflight.model.units import moment, size
from preflight_dashboard.rendering import chart_text
from preflight_dashboard.templating import figure
from preflight_server.features.comparisons import Standing, Sweep

Figure = dict[str, Any]

NAMED_MARKS = 3
MOST_TICKS = 6
MOST_LABELLED_CHANGES = 3
# Lines of one colour are told apart by these.
SYMBOLS = "circle", "square", "diamond", "triangle-up", "x", "cross", "star", "triangle-down"


class Mark(NamedTuple):
    name: str
    value: float
    straggler: Straggler | None


class Level(NamedTuple):
    name: str
    value: float
    colour: str
    dash: str


class Track(NamedTuple):
    component: str
    points: list[tuple[float, float]]  # time and figure
    straggler: Straggler | None


def _colour(straggler: Straggler | None, otherwise: str = "var(--accent)") -> str:
    if straggler is None:
        return otherwise
    return "var(--blocked)" if straggler.blocks else "var(--degraded)"


def histogram(standing: Standing, marks: Sequence[Mark]) -> Figure:
    """The cohort's bins, what they were held to, and some of its parts on the axis."""
    spread, unit = standing.distribution, chart_text(standing.cohort.unit)
    lowest, highest = spread.lowest, spread.highest
    width = (highest - lowest) / len(spread.counts)
    filled = {lowest + (n + 0.5) * width: count for n, count in enumerate(spread.counts) if count}
    bars = {
        "type": "bar",
        "x": [float(f"{centre:.7g}") for centre in filled],
        "y": list(filled.values()),
        "width": width,
        "marker": {"color": "var(--accent)", "opacity": 0.55},
        "hovertemplate": f"%{{y}} near %{{x:.4g}} {unit}<extra></extra>",
    }
    places = [min(max(mark.value, lowest), highest) for mark in marks]
    dots = {
        "mode": "markers",
        "x": places,
        "y": [0] * len(marks),
        "text": [f"{chart_text(mark.name)}: {figure(mark.value)} {unit}" for mark in marks],
        "hoverinfo": "text",
        "cliponaxis": False,
        "marker": {
            "color": [_colour(mark.straggler, "var(--text)") for mark in marks],
            "size": 9,
            "symbol": "diamond",
        },
    }
    levels = [level for level in _levels(standing) if level.name != "typical"]
    ends = _padded([lowest, highest, *(level.value for level in levels)], 0.04)
    names = [
        _pointer(mark, place, rank, place < sum(ends) / 2)
        for rank, (mark, place) in enumerate(zip(marks[:NAMED_MARKS], places, strict=False))
        if mark.straggler
    ]
    layout = {
        "showlegend": bool(levels),
        "hovermode": "closest",
        "xaxis": {
            "title": {"text": unit, "standoff": 4},
            "range": ends,
            "showgrid": False,
            "showline": True,
            "ticklabelstandoff": 4,
        },
        "yaxis": {"range": [0, 1.08 * max(spread.counts)], "nticks": 4, "tickformat": ",d"}
        | ({"dtick": 1} if max(spread.counts) < 5 else {}),
        "shapes": [_rule(level, "x") for level in levels],
        "annotations": names,
    }
    return {"data": [each | {"showlegend": False} for each in (bars, dots)], "layout": layout}


def history(standing: Standing, tracks: Sequence[Track], changes: Mapping[float, str]) -> Figure:
    """Parts over time, against today's references. `changes` names what was new at each time."""
    unit, symbols = chart_text(standing.cohort.unit), cycle(SYMBOLS)
    lines = [
        {
            "mode": "lines+markers",
            "name": chart_text(track.component),
            "x": [_date(time) for time, _ in track.points],
            "y": [float(f"{value:.5g}") for _, value in track.points],
            "line": {"color": _colour(track.straggler), "width": 2 if track.straggler else 1},
            "marker": {"size": 5, "symbol": next(symbols)} if track.straggler else {"size": 3},
            "opacity": 1 if track.straggler or len(tracks) == 1 else 0.5,
            "showlegend": bool(track.straggler) and len(tracks) > 1,
            "hovertemplate": f"{chart_text(track.component)}<br>%{{y:.4g}} {unit}"
            "<br>%{x|%b %d, %H:%M} UTC<extra></extra>",
        }
        for track in reversed(tracks)  # so that the slowest is on top
    ]
    levels = _levels(standing)
    values = [value for track in tracks for _, value in track.points]
    values += [level.value for level in levels]
    times = [*changes, *(time for track in tracks for time, _ in track.points)]
    first, last = _padded(times, 0.03, otherwise=3600)
    layout = {
        "showlegend": True,
        "hovermode": "closest",
        "xaxis": {
            "type": "date",
            "range": [_date(first), _date(last)],
            "showgrid": False,
            "nticks": MOST_TICKS,
        },
        "yaxis": {
            "title": {"text": unit},
            "range": _padded(values, 0.15, otherwise=0.05 * values[0] or 1),
        },
        "shapes": [_rule(level, "y") for level in levels] + [_change(time) for time in changes],
        "annotations": [
            _change_label(time, changes[time], rank, time < (first + last) / 2)
            for rank, time in enumerate(sorted(changes)[-MOST_LABELLED_CHANGES:])
        ],
    }
    return {"data": lines, "layout": layout}


def curves(standing: Standing, sweep: Sweep) -> Figure:
    unit, sizes = chart_text(standing.cohort.unit), [each.size for each in sweep.usual]
    band = {
        "mode": "lines",
        "name": "middle 80%",
        "x": sizes + sizes[::-1],
        "y": [each.high for each in sweep.usual] + [each.low for each in reversed(sweep.usual)],
        "fill": "toself",
        "fillcolor": "var(--accent)",
        "opacity": 0.25,
        "line": {"width": 0},
        "hoverinfo": "skip",
    }
    typical = {each.size: each.typical for each in sweep.usual}
    data = [band, _curve("typical", typical, unit, "var(--accent)", "circle")] if sizes else []
    for (straggler, curve), symbol in zip(sweep.slow.items(), cycle(SYMBOLS[1:])):
        data.append(_curve(straggler.node, curve, unit, _colour(straggler), symbol))
    ticks = sorted({*sizes}.union(*sweep.slow.values()), reverse=True)
    ticks = ticks[:: len(ticks) // (MOST_TICKS + 1) + 1]
    layout = {
        "showlegend": True,
        "hovermode": "closest",
        "xaxis": {
            "type": "log",
            "title": {"text": "message size"},
            "tickvals": ticks,
            "ticktext": [size(tick) for tick in ticks],
        },
        "yaxis": {"title": {"text": unit}, "rangemode": "tozero"},
    }
    return {"data": data, "layout": layout}


def _curve(name: str, curve: Mapping[float, float], unit: str, colour: str, symbol: str) -> Figure:
    return {
        "mode": "lines+markers",
        "name": chart_text(name),
        "x": list(curve),
        "y": list(curve.values()),
        "text": [
            f"{chart_text(name)}: {figure(value)} {unit} at {size(count)}"
            for count, value in curve.items()
        ],
        "hoverinfo": "text",
        "line": {"color": colour, "width": 2},
        "marker": {"symbol": symbol, "size": 7},
    }


def _levels(standing: Standing) -> list[Level]:
    levels, by_peers = [], standing.distribution.by_peers
    if by_peers:
        levels.append(Level("typical", standing.comparison.typical, "var(--quiet)", "solid"))
    levels += [Level("threshold", each.value, "var(--text)", "dash") for each in by_peers]
    if standing.cohort.floor is not None:
        levels.append(Level("floor", standing.cohort.floor, "var(--text)", "dot"))
    return levels


def _rule(level: Level, axis: str) -> Figure:
    """Its name is in the legend, where no two can overlap."""
    other = "y" if axis == "x" else "x"
    return {
        "type": "line",
        "name": f"{level.name} {figure(level.value)}",
        "showlegend": True,
        "line": {"color": level.colour, "width": 1.25, "dash": level.dash},
        f"{axis}0": level.value,
        f"{axis}1": level.value,
        f"{other}ref": "paper",
        f"{other}0": 0,
        f"{other}1": 1,
    }


def _pointer(mark: Mark, place: float, rank: int, is_on_the_left: bool) -> Figure:
    """The further out a part is, the higher its name, so that no line crosses another name."""
    return {
        "text": chart_text(_shortened(mark.name)),
        "x": place,
        "y": 0,
        "ax": 0,
        "ay": -22 - 17 * (NAMED_MARKS - 1 - rank),
        "xanchor": "left" if is_on_the_left else "right",
        "arrowhead": 0,
        "arrowwidth": 1,
        "arrowcolor": _colour(mark.straggler),
        "font": {"color": _colour(mark.straggler)},
        "bgcolor": "var(--card)",
        "borderpad": 1,
    }


def _change(time: float) -> Figure:
    line = {"color": "var(--quiet)", "width": 1, "dash": "dashdot"}
    ends = {"x0": _date(time), "x1": _date(time), "yref": "paper", "y0": 0, "y1": 1}
    return {"type": "line", "line": line, **ends}


def _change_label(time: float, text: str, rank: int, is_on_the_left: bool) -> Figure:
    return {
        "text": chart_text(_shortened(text)),
        "x": _date(time),
        "xanchor": "left" if is_on_the_left else "right",
        "yref": "paper",
        "y": 0,
        "yanchor": "bottom",
        "yshift": 16 * rank,
        "showarrow": False,
        "bgcolor": "var(--card)",
    }


def _padded(values: Sequence[float], share: float, otherwise: float = 1) -> tuple[float, float]:
    """An axis's range. Left to itself, plotly.js would stretch it to fit labels, and not lines."""
    padding = share * (max(values) - min(values))
    return min(values) - (padding or otherwise), max(values) + (padding or otherwise)


def _date(time: float) -> str:
    return f"{moment(time):%Y-%m-%d %H:%M:%S}"


def _shortened(text: str, most: int = 28) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"
