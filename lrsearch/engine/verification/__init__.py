"""Whether a run's found schedule beats the original recipe, on new seeds."""
