# A character-level transformer, to show `task:`. With no text it learns from the source of
# Python's own `argparse`; for yours, add --set task.text=/path/to/book.txt
epochs: 8
task:
  name: char_transformer.py:make_task
  context: 64
  width: 64
  layers: 2
  batch_size: 16
steps_per_epoch: 100
clip_norm: 1.0
