"""A copy of the run folder elsewhere, from which another machine can resume."""
