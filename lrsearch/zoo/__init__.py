"""Built-in data, models, optimizers and losses."""
