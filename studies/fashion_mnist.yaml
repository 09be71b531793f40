# A small CNN on Fashion-MNIST, with the per-epoch greedy search. A few minutes on two CPU cores.
# The files of Debian's dataset-fashion-mnist are used if they are installed; otherwise the 30 MB
# are downloaded once into ~/.cache/lrsearch. `path: a/folder` under data says where else to look.
epochs: 5
data: {name: fashion_mnist, batch_size: 128, valid: 0.1}
model: {name: cnn, channels: [16, 32]}
optimizer: {name: adamw, lr: 2e-3}
monitor: valid_accuracy
search:
  strategy: greedy
  gammas: [0.5, 1, 2]
