# Predict a number from the other columns of a table. `lrsearch init --data` fits such a study
# to your table. Or point this one at it:
#   lrsearch run studies/table_regression.yaml --set data.path=/path/to/x.csv --set data.target=y
epochs: 40
data:
  name: table
  path: houses.csv
  target: price
  test: 0.1  # evaluated once, at the end
model: tabular
optimizer: {name: adamw, weight_decay: 0.05, decay_biases_and_norms: false}
loss: huber
metrics: [mae, r2]  # in the target's own units
