"""Where branches run."""
