"""HTML: the report, the page of a comparison, and what a notebook shows."""
