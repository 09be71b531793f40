"""Progress displays and trackers."""
