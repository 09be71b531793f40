"""Models by name, fitted to the data."""
