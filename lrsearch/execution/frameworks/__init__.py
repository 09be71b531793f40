"""Branches that train in a framework's own loop, under the step hook."""
