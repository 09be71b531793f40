epochs: 2
device: cpu
data: {name: image_masks, path: scenes, batch_size: 3}
model: {name: unet, channels: [3]}
optimizer: {name: sgd, lr: 0.3}
search: {strategy: greedy, gammas: [1]}
