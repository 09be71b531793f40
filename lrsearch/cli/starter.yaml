# A study for lrsearch. Try it with `lrsearch check`, then `lrsearch run`.
# Paths are relative to this file. `lrsearch schema` prints a JSON Schema for your editor.
seed: 0
epochs: 20

# digits needs no download. `lrsearch init --data PATH` writes a study for your own table or images.
data: {name: digits}

# mlp, cnn, or any torchvision model, such as {name: resnet18, weights: DEFAULT}.
model: {name: mlp}

# The rate is only where the search starts, so a rough guess will do.
optimizer: {name: adamw, lr: 1e-3}

# For your own PyTorch code, replace data, model and optimizer with a function
# that returns lrsearch.Task(model, optimizer, loss, train_loader, valid_loader):
#   task: train.py:make_task

# What picks the winners: the validation loss, or a metric such as valid_accuracy.
monitor: valid_loss

search:
  strategy: lookahead   # or greedy (a fork every epoch), pbt, fixed
  budget: 2             # the most it may cost, in full runs; or a duration such as 2h
  # gammas: [0.5, 1, 2] # the factors on the rate at each fork
  # patience: 5         # stop after this many epochs with no new best
  # space:              # what to search besides the rate
  #   weight_decay: {gammas: [0.3, 1, 3]}
