"""The words that the dashboards are written in: queries, charts, and the page around them."""

import json
import re
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import DataSourceRef, StackingMode, TooltipDisplayMode
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    VariableRefresh,
)

Chart = timeseries.Panel
Lines = dict[str, str]
"""From a legend to its query."""

_SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
_COLUMNS = 24


def series(name: str, *matchers: str) -> str:
    return "baton_" + name + "{" + ", ".join(['service="$service"', *matchers]) + "}"


def rate(name: str, *matchers: str, by: str = "") -> str:
    grouping = f" by ({by}) " if by else ""
    return f"sum{grouping}(rate({series(name, *matchers)}[$__rate_interval]))"


def events(counter: str, by: str) -> str:
    """Of the service as a whole. Every router may count the same one."""
    return f"max by ({by}) (increase({series(counter)}[$__rate_interval]))"


def mean(histogram: str, *matchers: str, by: str = "") -> str:
    return " / ".join(rate(f"{histogram}_{part}", *matchers, by=by) for part in ("sum", "count"))


def percentile(percent: int, histogram: str, *matchers: str, by: str = "") -> str:
    buckets = rate(f"{histogram}_bucket", *matchers, by=f"le, {by}" if by else "le")
    return f"histogram_quantile({percent / 100}, {buckets})"


def percentiles(histogram: str) -> Lines:
    return {f"p{percent}": percentile(percent, histogram) for percent in (50, 90, 99)}


def chart(title: str, unit: str, description: str, lines: Lines, stacked: bool = False) -> Chart:
    panel = Chart().title(title).unit(unit).description(description).datasource(_SOURCE).min(0)
    panel.legend(common.VizLegendOptions().show_legend(True))
    panel.tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
    if unit == "percentunit":
        panel.axis_soft_max(1)
    if stacked:
        panel.stacking(common.StackingConfig().mode(StackingMode.NORMAL)).fill_opacity(40)
    for letter, (legend, query) in zip(ascii_uppercase, lines.items(), strict=False):
        legend = re.sub(r"\{\w+\}", r"{\g<0>}", legend)  # Grafana's braces are double.
        target = prometheus.Dataquery().datasource(_SOURCE).ref_id(letter).range()
        panel.with_target(target.expr(query).legend_format(legend))
    return panel


def page(uid: str, title: str, rows: dict[str, list[Chart]]) -> str:
    """A dashboard's JSON. A row's charts share its width, three to a line if they are many."""
    services = dashboard.QueryVariable("service").label("Service").datasource(_SOURCE)
    services.query("label_values(baton_workers, service)")
    others = dashboard.DashboardLink("Baton").type(DashboardLinkType.DASHBOARDS).tags(["baton"])
    board = (
        dashboard.Dashboard(title)
        .uid(uid)
        .tags(["baton"])
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(services.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED))
        .link(others.include_vars(True).keep_time(True))
    )
    for heading, charts in rows.items():
        board.with_row(dashboard.Row(heading))
        for each in charts:
            board.with_panel(each.height(8).span(_COLUMNS // min(len(charts), 3)))
    built = board.build()
    for number, panel in enumerate(built.panels or [], 1):
        panel.id_val = number
    return json.dumps(built, cls=JSONEncoder, indent=1, sort_keys=True) + "\n"
