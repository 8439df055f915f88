"""One self-contained HTML page of tables and interactive plots."""

from collections.abc import Collection, Mapping, Sequence
from html import escape
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import pandas as pd
import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader
from markupsafe import Markup
from plotly.colors import qualitative
from plotly.offline import get_plotlyjs

COLOURS = qualitative.D3
REFERENCE_LINE = {"color": "grey", "dash": "dot"}
_MAX_MARKER_COUNT = 40
# Marks text cells until pandas has escaped the table. It is a private-use character.
_TEXT_MARK = "\ue000"


class Table(NamedTuple):
    """A frame whose named columns and rows hold fractions to show as percentages, or ratios to show with 2 decimals."""

    frame: pd.DataFrame
    percent_columns: Collection[Any] = ()
    percent_rows: Collection[Any] = ()
    ratio_columns: Collection[Any] = ()
    percent_decimals: int = 1


Item: TypeAlias = go.Figure | pd.DataFrame | Table


class Section(NamedTuple):
    title: str
    note: str
    items: Sequence[Item]
    listed: bool = True
    """Whether the chapter's navigation bar links to it."""


def make_figure(x_title: str, y_title: str, percent: bool = False) -> go.Figure:
    """`percent` shows y values as percentages. Plotly parses tags in labels, so callers escape users' text."""
    axis = {"automargin": True, "zerolinecolor": "#c3cad2"}
    percent_format = {"tickformat": ".2~%", "hoverformat": ".2%"} if percent else {}
    return go.Figure(
        layout={
            # Plotly's named templates take longer to validate than the rest of a figure.
            "template": {"layout": {"font": {"color": "#1f2933"}}},
            "xaxis": axis | {"title": x_title},
            "yaxis": axis | {"title": y_title} | percent_format,
            "colorway": COLOURS,
            "height": 360,
            "margin": {"l": 60, "r": 36, "t": 30, "b": 50},
            "modebar": {"orientation": "v"},
            "showlegend": True,
            "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
        }
    )


def plot_series(
    series: Mapping[Any, pd.Series | None], x_title: str, y_title: str, *, bars: bool = False, percent: bool = False
) -> go.Figure:
    """Draw a trace per series, with names and labels escaped. A None or empty series still takes up its colour."""
    figure = make_figure(x_title, y_title, percent)
    for position, (name, values) in enumerate(series.items()):
        if values is None or values.isna().all():
            continue
        trace = {"y": values.to_numpy(), "name": escape(str(name)), "marker_color": COLOURS[position % len(COLOURS)]}
        if bars:
            figure.add_bar(x=[escape(str(label)) for label in values.index], **trace)
        else:
            # Dates as YYYY-MM-DD: Plotly would write each with nine decimals of a second.
            x = values.index.strftime("%Y-%m-%d") if isinstance(values.index, pd.DatetimeIndex) else values.index
            figure.add_scatter(x=x, mode="lines+markers" if len(values) < _MAX_MARKER_COUNT else "lines", **trace)
    if bars:
        figure.layout.xaxis.type = "category"
    return figure


def plot_heatmap(frame: pd.DataFrame, title: str, *, percent: bool = False) -> go.Figure:
    """Draw a frame of dates by names, with a row of colours per name: red above zero and blue below."""
    figure, number_format = make_figure(title, ""), ".1~%" if percent else ".2~f"
    figure.add_heatmap(
        x=frame.index,
        y=[escape(str(name)) for name in frame.columns],
        z=frame.to_numpy().T,
        zmid=0,
        colorscale="RdBu_r",
        colorbar={"tickformat": number_format, "thickness": 12},
        zhoverformat=number_format,
        name="",
    )
    figure.layout.update(height=max(360, 100 + 15 * frame.shape[1]), yaxis={"type": "category", "dtick": 1})
    return figure


def _format_cell(table: Table, row: Any, column: Any, value: Any) -> str:
    if pd.isna(value):
        return ""
    if not isinstance(value, Real) or isinstance(value, bool):
        return f"{_TEXT_MARK}{value}"
    number = float(value)
    if column in table.percent_columns or row in table.percent_rows:
        return f"{number:z,.{table.percent_decimals}%}"
    if column in table.ratio_columns:
        return f"{number:z,.2f}"
    is_count = isinstance(value, int) or abs(number) >= 1000 or (number > 1 and number.is_integer())
    return f"{number:,.0f}" if is_count else f"{number:z.4f}"


def _render_item(item: Item) -> Markup:
    if isinstance(item, go.Figure):
        if not item.data:
            return Markup()
        # Plotly's JSON has < and > escaped, so no text can end the script element.
        element = Markup('<div class="plot" style="height: {}px"><script type="application/json">{}</script></div>')
        return element.format(item.layout.height or 360, Markup(item.to_json()))
    table = item if isinstance(item, Table) else Table(item)
    frame = table.frame
    cells = [
        [_format_cell(table, row, column, value) for column, value in zip(frame.columns, values, strict=True)]
        for row, *values in frame.itertuples(name=None)
    ]
    html = pd.DataFrame(cells, frame.index, frame.columns).to_html(border=0)
    html = html.replace(f"<td>{_TEXT_MARK}", '<td class="text">')
    return Markup('<div class="table">{}</div>').format(Markup(html))


def render_page(title: str, chapters: Mapping[str, Sequence[Section]], lead: str = "") -> str:
    template = Environment(loader=PackageLoader(__package__, "."), autoescape=True).get_template("page.html")
    return template.render(title=title, lead=lead, chapters=chapters, html=_render_item, plotly=Markup(get_plotlyjs()))
