"""Figures of the tables. Each function returns a matplotlib Figure and opens no window."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fusemoe_kernels.monitor.attention import ChannelAttention
from fusemoe_kernels.monitor.table import Table
from fusemoe_kernels.runtime.checks import check_int

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]

MOST_LABELLED_EXPERTS = 16  # with more, the cells are too narrow for their numbers
# For text that holds the user's names, in which matplotlib would read $, ^ and _ as markup.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}


def plot_usage(table: Table) -> "Figure":
    """Draw each expert's share as a heat map for each layer, with the dropped choices.

    Like the other plots, it needs the extra `fusemoe-kernels[plot]` and opens no window.

    Args:
        table: From `Recording.usage`.

    Returns:
        A matplotlib figure.
    """
    _check_table(table, "dropped", "Recording.usage()")

    def label(row: Row) -> str:
        dropped = f"\n{row['dropped']:.1%} dropped" if row["dropped"] else ""
        return (row["modality"] or "all tokens") + dropped

    return _heat_maps(table, label, None)


def plot_classes(table: Table) -> "Figure":
    """Draw each expert's share within each class as a heat map for each layer.

    Args:
        table: From `Recording.by_class`.

    Returns:
        A matplotlib figure.
    """
    _check_table(table, "class", "Recording.by_class()")

    def label(row: Row) -> str:
        name = row["class"] if isinstance(row["class"], str) else f"class {row['class']}"
        return f"{row['modality']}: {name}" if row["modality"] else name

    return _heat_maps(table, label, "modality")


def plot_shift(table: Table) -> "Figure":
    """Draw the change in each expert's share as a heat map for each layer.

    Args:
        table: From `missing_shift` or `shift`.

    Returns:
        A matplotlib figure.
    """
    _check_table(table, "moved", "missing_shift() or shift()")

    def label(row: Row) -> str:
        tokens = f"{row['modality'] or 'all'} tokens"
        if "missing" not in row:
            return tokens
        own = row["missing"] == row["modality"]
        return f"without {row['missing']}: {'its stand-in' if own else tokens}"

    return _heat_maps(table, label, "missing" if "missing" in table.rows[0] else None)


def plot_attention(attention: ChannelAttention, sample: int = 0) -> "Figure":
    """Draw one sample's attention, averaged over the heads: a dot for each query and observation.

    Args:
        attention: From `attention_weights`.
        sample: Which sample of the batch.

    Returns:
        A matplotlib figure.
    """
    if not isinstance(attention, ChannelAttention):
        raise TypeError(
            f"attention must come from attention_weights(), got {type(attention).__name__}"
        )
    check_int("sample", sample, 0, len(attention.times) - 1)
    observed = attention.observed[sample]
    weights = attention.weights[sample].mean(0)[:, observed].flatten().tolist()
    times, queries = attention.times[sample][observed].tolist(), attention.query_times.tolist()

    figure = _new_figure(7, 4)
    axes = figure.subplots()
    figure.suptitle(f"Attention to {attention.label}, in sample {sample}", **AS_TYPED)
    axes.set(xlabel="time of the observation", ylabel="query time")
    axes.update_datalim([(queries[0], queries[0]), (queries[-1], queries[-1])])
    if not times:
        axes.autoscale_view()
        axes.text(0.5, 0.5, "never observed", ha="center", transform=axes.transAxes)
        return figure
    dots = axes.scatter(
        times * len(queries),
        [query for query in queries for _ in times],
        c=weights,
        s=min(60.0, (190 / len(queries)) ** 2),
        marker="s",
        linewidths=0,
        vmin=0,
    )
    figure.colorbar(dots, label="weight")
    return figure


def _heat_maps(table: Table, label: Callable[[Row], str], grouped_by: str | None) -> "Figure":
    layers = {row["layer"]: table.where(layer=row["layer"]).rows for row in table.rows}
    experts = max(len(row["experts"]) for row in table.rows)
    heights = [0.36 * len(rows) for rows in layers.values()]
    width = max(7.5, 3.5 + 0.5 * min(experts, MOST_LABELLED_EXPERTS))
    figure = _new_figure(width, 0.8 + sum(heights) + 0.6 * len(layers))
    figure.suptitle(table.title, **AS_TYPED)
    panels = figure.subplots(len(layers), squeeze=False, height_ratios=heights)[:, 0]
    limit = max(1.0, *(100 * abs(x) for row in table.rows for x in row["experts"]))
    for axes, (layer, rows) in zip(panels, layers.items(), strict=True):
        percents = [[100 * x for x in row["experts"]] for row in rows]
        colours, lowest = ("RdBu_r", -limit) if table.signed else ("Blues", 0)
        image = axes.imshow(percents, cmap=colours, vmin=lowest, vmax=limit, aspect="auto")
        axes.set_title(layer, loc="left", fontsize="medium", **AS_TYPED)
        axes.set_yticks(
            range(len(rows)), [label(row) for row in rows], fontsize="small", **AS_TYPED
        )
        axes.tick_params(length=0)
        if len(percents[0]) <= MOST_LABELLED_EXPERTS:
            axes.set_xticks(range(len(percents[0])))
            _write_cells(axes, percents, limit, table.signed)
        for i in range(1, len(rows)):
            if grouped_by is not None and rows[i][grouped_by] != rows[i - 1][grouped_by]:
                axes.axhline(i - 0.5, color="black", linewidth=0.8)
    panels[-1].set_xlabel("expert")
    unit = "percentage points" if table.signed else "%"
    figure.colorbar(image, ax=panels, aspect=10 + 4 * sum(heights)).set_label(unit, **AS_TYPED)
    return figure


def _write_cells(
    axes: Any, percents: Sequence[Sequence[float]], limit: float, signed: bool
) -> None:
    for y, row in enumerate(percents):
        for x, percent in enumerate(row):
            text = f"{percent:{'+' if signed else ''}.{0 if limit >= 10 else 1}f}"
            colour = "white" if abs(percent) > 0.6 * limit else "black"
            shown = text if float(text) else "0"
            axes.text(x, y, shown, ha="center", va="center", color=colour, fontsize="small")


def _new_figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError('plots need matplotlib: pip install "fusemoe-kernels[plot]"') from error
    return Figure(figsize=(width, height), dpi=120, layout="constrained")


def _check_table(table: Table, column: str, source: str) -> None:
    if not isinstance(table, Table):
        raise TypeError(f"table must be the Table from {source}, got {type(table).__name__}")
    if not table.rows or column not in table.rows[0]:
        found = repr(table.title) if table.rows else "no rows"
        raise ValueError(f"table must have rows from {source}, got {found}")
