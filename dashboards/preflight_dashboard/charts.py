"""Builds plotly.js charts of benchmark results."""

import html
from collections.abc import Mapping, Sequence
from itertools import cycle
from math import inf
from typing import Any, NamedTuple

from preflight.model.comparisons import Straggler
from preflight.model.units import format_number, format_size, to_datetime
from preflight_server.features.comparisons import CohortResult, Sweep

Figure = dict[str, Any]

MAX_LABELLED_MARKS = 3
MAX_TICKS = 6
MAX_LABEL = 18  # characters, which is half of the narrowest chart
MAX_LABELLED_CHANGES = 3
# These tell apart lines of the same colour.
SYMBOLS = "circle", "square", "diamond", "triangle-up", "x", "cross", "star", "triangle-down"


class Mark(NamedTuple):
    """One node or part, marked on a histogram's axis."""

    name: str
    value: float
    straggler: Straggler | None


class _ReferenceLine(NamedTuple):
    """A value that results are compared with: the typical one, a threshold or the floor."""

    name: str
    value: float
    colour: str
    dash: str


class PartSeries(NamedTuple):
    """One part's results over time."""

    component: str
    points: list[tuple[float, float]]  # time and value
    straggler: Straggler | None


def histogram(result: CohortResult, marks: Sequence[Mark]) -> Figure:
    """Chart a cohort's distribution, with its thresholds and floor and some parts marked.

    Where the axis is cut, a mark beyond the cut gets a label with its value, and no position.
    """
    distribution, unit = result.distribution, _escape(result.cohort.unit)
    lowest, highest = distribution.lowest, distribution.highest
    width = (highest - lowest) / len(distribution.counts)
    bins = {lowest + (i + 0.5) * width: n for i, n in enumerate(distribution.counts) if n}
    bars = {
        "type": "bar",
        "x": [float(f"{centre:.7g}") for centre in bins],
        "y": list(bins.values()),
        "width": width,
        "marker": {"color": "var(--accent)", "opacity": 0.55},
        "hovertext": [f"{n:,} near {format_number(centre)} {unit}" for centre, n in bins.items()],
        "hoverinfo": "text",
    }
    cut = highest if distribution.beyond else inf
    drawn = [mark for mark in marks if mark.value <= cut]
    dots = {
        "mode": "markers",
        "x": [mark.value for mark in drawn],
        "y": [0] * len(drawn),
        "text": [f"{_escape(mark.name)}: {format_number(mark.value)} {unit}" for mark in drawn],
        "hoverinfo": "text",
        "cliponaxis": False,
        "marker": {
            "color": [_colour(mark.straggler, "var(--text)") for mark in drawn],
            "size": 9,
            "symbol": "diamond",
        },
    }
    references = [line for line in _reference_lines(result) if line.name != "typical"]
    shown = [lowest, highest, *(each.value for each in references), *(each.value for each in drawn)]
    x_range = _padded_range(shown, 0.04)
    labelled = [m for m in marks[:MAX_LABELLED_MARKS] if m.straggler or m.value > cut]
    names = _shorten([mark.name for mark in labelled])
    labels = [
        _mark_label(mark, names[mark.name], rank, mark.value < sum(x_range) / 2)
        if mark.value <= cut
        else _beyond_label(mark, f"{names[mark.name]}: {format_number(mark.value)} →", rank)
        for rank, mark in enumerate(labelled)
    ]
    shapes, title = [_reference_shape(reference, "x") for reference in references], unit
    if distribution.beyond:
        title += f" (axis cut at {format_number(cut)}; {distribution.beyond:,} beyond)"
        labels.append({"text": "//", "x": cut, "y": 0, "showarrow": False, "font": {"size": 18}})
    tallest = max(distribution.counts)
    y_axis = {"range": [0, 1.08 * tallest], "nticks": 4, "tickformat": ",d"}
    if tallest < 5:
        y_axis["dtick"] = 1
    layout = {
        "showlegend": bool(references),
        "hovermode": "closest",
        "xaxis": {
            "title": {"text": title.strip(), "standoff": 4},
            "range": x_range,
            "showgrid": False,
            "showline": True,
            "ticklabelstandoff": 4,
        },
        "yaxis": y_axis,
        "shapes": shapes,
        "annotations": labels,
    }
    return {"data": [trace | {"showlegend": False} for trace in (bars, dots)], "layout": layout}


def history(
    unit: str,
    all_series: Sequence[PartSeries],
    changes: Mapping[float, str],
    result: CohortResult | None = None,
) -> Figure:
    """Chart parts' results over time, against the thresholds of `result` if there is one.

    `changes` has a label for each change of version.
    """
    unit, symbols = _escape(unit), cycle(SYMBOLS)
    names = _shorten([series.component for series in all_series]) | _shorten([*changes.values()])
    lines = [
        {
            "mode": "lines+markers",
            "name": _escape(names[series.component]),
            "x": [_format_time(time) for time, _ in series.points],
            "y": [float(f"{value:.7g}") for _, value in series.points],
            "line": {"color": _colour(series.straggler), "width": 2 if series.straggler else 1},
            "marker": {"size": 5, "symbol": next(symbols)} if series.straggler else {"size": 4},
            "opacity": 1 if series.straggler or len(all_series) == 1 else 0.5,
            "showlegend": bool(series.straggler) and len(all_series) > 1,
            "text": [format_number(value) for _, value in series.points],
            "hovertemplate": f"{_escape(series.component)}<br>%{{text}} {unit}"
            "<br>%{x|%b %d, %H:%M} UTC<extra></extra>",
        }
        for series in reversed(all_series)  # so that the slowest is on top
    ]
    references = _reference_lines(result) if result else []
    values = [value for series in all_series for _, value in series.points]
    values += [reference.value for reference in references]
    times = [*changes, *(time for series in all_series for time, _ in series.points)]
    bottom, top = _padded_range(values, 0.15, default=0.05 * values[0] or 1)
    first, last = _padded_range(times, 0.03, default=3600)
    layout = {
        "showlegend": True,
        "hovermode": "closest",
        "xaxis": {
            "type": "date",
            "range": [_format_time(first), _format_time(last)],
            "showgrid": False,
            "nticks": MAX_TICKS,
        },
        "yaxis": {
            "title": {"text": unit},
            "range": [max(bottom, -0.03 * top), top],  # room for a marker at zero
        },
        "shapes": [*(_reference_shape(r, "y") for r in references), *map(_change_shape, changes)],
        "annotations": [
            _change_label(time, names[changes[time]], rank, time < (first + last) / 2)
            for rank, time in enumerate(sorted(changes)[-MAX_LABELLED_CHANGES:])
        ],
    }
    return {"data": lines, "layout": layout}


def curves(result: CohortResult, sweep: Sweep) -> Figure:
    """Chart a cohort's normal speed by message size, with the curves of its slowest nodes."""
    unit, sizes = _escape(result.cohort.unit), [point.size for point in sweep.ranges]
    lows, highs = [point.low for point in sweep.ranges], [point.high for point in sweep.ranges]
    band = {
        "mode": "lines",
        "name": "middle 80%",
        "x": sizes + sizes[::-1],
        "y": highs + lows[::-1],
        "fill": "toself",
        "fillcolor": "var(--accent)",
        "opacity": 0.25,
        "line": {"width": 0},
        "hoverinfo": "skip",
    }
    typical = {point.size: point.typical for point in sweep.ranges}
    data: list[Figure] = []
    if sizes:
        data += [band, _curve_trace("typical", typical, unit, "var(--accent)", "circle")]
    names = _shorten([straggler.node for straggler in sweep.slow])
    for (straggler, curve), symbol in zip(sweep.slow.items(), cycle(SYMBOLS[1:])):
        trace = _curve_trace(straggler.node, curve, unit, _colour(straggler), symbol)
        data.append(trace | {"name": names[straggler.node]})
    ticks = sorted({*sizes}.union(*sweep.slow.values()), reverse=True)
    step = len(ticks) // (MAX_TICKS + 1) + 1
    ticks = ticks[::step]
    layout = {
        "showlegend": True,
        "hovermode": "closest",
        "xaxis": {
            "type": "log",
            "title": {"text": "message size"},
            "tickvals": ticks,
            "ticktext": [format_size(tick) for tick in ticks],
        },
        "yaxis": {"title": {"text": unit}, "rangemode": "tozero"},
    }
    return {"data": data, "layout": layout}


def _colour(straggler: Straggler | None, default: str = "var(--accent)") -> str:
    if straggler is None:
        return default
    return "var(--blocked)" if straggler.blocks else "var(--degraded)"


def _escape(text: str) -> str:
    """Escape a label, in which plotly.js would interpret HTML tags and `%{...}`."""
    return html.escape(text, quote=False).replace("%{", "%&#123;")


def _curve_trace(
    name: str, curve: Mapping[float, float], unit: str, colour: str, symbol: str
) -> Figure:
    return {
        "mode": "lines+markers",
        "name": _escape(name),
        "x": list(curve),
        "y": list(curve.values()),
        "text": [
            f"{_escape(name)}: {format_number(value)} {unit} at {format_size(size_bytes)}"
            for size_bytes, value in curve.items()
        ],
        "hoverinfo": "text",
        "line": {"color": colour, "width": 2},
        "marker": {"symbol": symbol, "size": 7},
    }


def _reference_lines(result: CohortResult) -> list[_ReferenceLine]:
    by_peers = result.distribution.by_peers
    typical = _ReferenceLine("typical", result.comparison.typical, "var(--muted)", "solid")
    references = [typical] if by_peers else []
    references += [_ReferenceLine("threshold", t.value, "var(--text)", "dash") for t in by_peers]
    if result.cohort.floor is not None:
        references.append(_ReferenceLine("floor", result.cohort.floor, "var(--text)", "dot"))
    return references


def _reference_shape(reference: _ReferenceLine, axis: str) -> Figure:
    """Draw a reference line. Its name goes in the legend, where names cannot overlap."""
    other = "y" if axis == "x" else "x"
    return {
        "type": "line",
        "name": f"{reference.name} {format_number(reference.value)}",
        "showlegend": True,
        "line": {"color": reference.colour, "width": 1.25, "dash": reference.dash},
        f"{axis}0": reference.value,
        f"{axis}1": reference.value,
        f"{other}ref": "paper",
        f"{other}0": 0,
        f"{other}1": 1,
    }


def _mark_label(mark: Mark, name: str, rank: int, is_on_the_left: bool) -> Figure:
    """Label a mark. The further out it is, the higher its label, so no line crosses a label."""
    return {
        "text": _escape(name),
        "x": mark.value,
        "y": 0,
        "ax": 0,
        "ay": -_label_height(rank),
        "xanchor": "left" if is_on_the_left else "right",
        "arrowhead": 0,
        "arrowwidth": 1,
        "arrowcolor": _colour(mark.straggler),
        "font": {"color": _colour(mark.straggler)},
        "bgcolor": "var(--card)",
        "borderpad": 1,
    }


def _beyond_label(mark: Mark, text: str, rank: int) -> Figure:
    """Label a mark that lies beyond the cut, at the edge and in the row that `rank` gives it."""
    return {
        "text": _escape(text),
        "xref": "paper",
        "x": 1,
        "xanchor": "right",
        "y": 0,
        "yshift": _label_height(rank),
        "showarrow": False,
        "font": {"color": _colour(mark.straggler, "var(--text)")},
        "bgcolor": "var(--card)",
    }


def _label_height(rank: int) -> int:
    return 22 + 19 * (MAX_LABELLED_MARKS - 1 - rank)


def _change_shape(time: float) -> Figure:
    line = {"color": "var(--muted)", "width": 1, "dash": "dashdot"}
    ends = {"x0": _format_time(time), "x1": _format_time(time), "yref": "paper", "y0": 0, "y1": 1}
    return {"type": "line", "line": line, **ends}


def _change_label(time: float, text: str, rank: int, is_on_the_left: bool) -> Figure:
    return {
        "text": _escape(text),
        "x": _format_time(time),
        "xanchor": "left" if is_on_the_left else "right",
        "yref": "paper",
        "y": 0,
        "yanchor": "bottom",
        "yshift": 16 * rank,
        "showarrow": False,
        "bgcolor": "var(--card)",
    }


def _padded_range(values: Sequence[float], share: float, default: float = 1) -> tuple[float, float]:
    """Return an axis range around the values. plotly.js's own would fit labels but not lines."""
    padding = share * (max(values) - min(values))
    return min(values) - (padding or default), max(values) + (padding or default)


def _format_time(time: float) -> str:
    return f"{to_datetime(time):%Y-%m-%d %H:%M:%S}"


def _shared_length(one: str, other: str) -> int:
    return next((i for i, c in enumerate(one) if other[i : i + 1] != c), len(one))


def _shorten(names: Sequence[str]) -> dict[str, str]:
    """Return a label for each name that fits a chart, and keeps where it differs from the rest.

    `hostlist.short_names` drops only whole words that all names share, so it bounds no length.
    """
    labels, half = {}, MAX_LABEL // 2
    for name in names:
        shared = max((_shared_length(name, n) for n in names if n != name), default=0)
        if len(name) <= MAX_LABEL:
            labels[name] = name
        elif half - 1 <= shared < len(name) - half:
            labels[name] = f"…{name[shared - half + 1 : shared + half - 1]}…"
        else:
            labels[name] = f"{name[: half - 1]}…{name[-half:]}"
    return labels
