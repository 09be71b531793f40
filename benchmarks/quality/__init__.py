"""Test loss against cost, for the default search and its peers."""
