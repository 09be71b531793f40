epochs: 4
data: {name: table, path: table.csv, target: price, batch_size: 16, numeric: [size]}
model: {name: tabular, hidden: [4], members: 2}
device: cpu
