"""Wall time against the loop that people write by hand, as ratios within one run."""
