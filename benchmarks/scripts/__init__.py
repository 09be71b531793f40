"""`lrsearch tune` on small training scripts, against each script's own sweep."""
