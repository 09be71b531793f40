# Fork the best checkpoint in every epoch, at half, the same and twice its rate.
# Optuna's median pruner drops the losers early, so all of it costs two runs.
epochs: 12
data: digits
model: mlp
optimizer: adamw
search:
  horizon: 1
  gammas: [0.5, 1, 2]
  pruner: median
