epochs: 2
device: cpu
data: {name: image_folder, path: photos, batch_size: 3, transforms: [invert.py:invert]}
model: {name: mlp, hidden: [2]}
optimizer: {name: sgd, lr: 0.3}
search: {strategy: greedy, gammas: [1]}
