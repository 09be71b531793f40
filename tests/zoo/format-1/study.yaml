epochs: 3
device: cpu
data: {name: table, path: table.csv, target: label, batch_size: 16}
model: {name: mlp, hidden: [4]}
optimizer: {name: sgd, lr: 0.3}
search: {strategy: greedy, gammas: [0.5, 2]}
