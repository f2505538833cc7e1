"""Seeing what the gates do."""

from fusemoe_kernels.monitor.attention import ChannelAttention, attention_weights
from fusemoe_kernels.monitor.plots import plot_attention, plot_classes, plot_shift, plot_usage
from fusemoe_kernels.monitor.recording import Problem, Recording, record
from fusemoe_kernels.monitor.shifts import missing_shift, shift
from fusemoe_kernels.monitor.similarity import expert_similarity
from fusemoe_kernels.monitor.table import Table

__all__ = [
    "ChannelAttention",
    "Problem",
    "Recording",
    "Table",
    "attention_weights",
    "expert_similarity",
    "missing_shift",
    "plot_attention",
    "plot_classes",
    "plot_shift",
    "plot_usage",
    "record",
    "shift",
]
