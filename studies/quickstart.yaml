# A first search: a small network on scikit-learn's 8x8 digits. Nothing is downloaded.
#   lrsearch run studies/quickstart.yaml
epochs: 16
data: {name: digits, batch_size: 64}
model: mlp
optimizer: {name: adamw, lr: 1e-3}  # only a start: the search finds the rate
