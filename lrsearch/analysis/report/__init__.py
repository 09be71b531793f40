"""The report, the comparison page and their versions for notebooks, as HTML."""

from lrsearch.analysis.report.pages import (
    comparison_card,
    comparison_page,
    report_page,
    result_card,
)
