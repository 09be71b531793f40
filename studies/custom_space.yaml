# Search weight decay, dropout, label smoothing and the effective batch size beside the rate.
#   lrsearch run studies/custom_space.yaml
epochs: 24
data: {name: digits, batch_size: 32}
model: {name: mlp, dropout: 0.1}
optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.01}
search:
  budget: 6  # more dimensions need more branches
  space:
    weight_decay: {gammas: [0.25, 1, 4], high: 1}
    model.dropout: {low: 0, high: 0.5}
    loss.label_smoothing: {choices: [0, 0.05]}
    accumulate: {choices: [1, 2]}
