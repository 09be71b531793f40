"""Plotly figures. Each module computes plain data first, and then draws it."""
