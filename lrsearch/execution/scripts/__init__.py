"""Running somebody's training command: for short trials that leave no trace, and once for real.

Nothing is imported here, so that the process in `guard` starts quickly.
"""
