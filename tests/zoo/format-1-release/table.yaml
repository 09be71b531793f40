epochs: 2
device: cpu
data: {name: table, path: table.csv, target: label, batch_size: 16}
model: {name: mlp, hidden: [2]}
optimizer: {name: sgd, lr: 0.3}
search: {strategy: greedy, gammas: [1]}
