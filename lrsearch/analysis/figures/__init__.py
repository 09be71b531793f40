"""Plotly figures of a run. Each module first computes plain data, and then draws it."""

from lrsearch.analysis.figures.plots import Plots
