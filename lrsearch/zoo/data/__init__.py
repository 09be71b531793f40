"""What all kinds of data share: targets, splits and the loader."""
