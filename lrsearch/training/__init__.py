"""The one runner that every strategy and executor trains through."""
