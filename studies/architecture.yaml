# Search the model's size, the batch size and the strength of augmentation, each at its own rate.
#   lrsearch run studies/architecture.yaml
epochs: 20
data:
  name: digits
  transforms: [{name: RandomCrop, size: 8, padding: 1}]
model: mlp
search:
  budget: 4  # eight variants; each round drops half of them
  space:
    model.hidden: {choices: [[32], [256, 256]]}
    data.batch_size: {choices: [32, 128]}
    data.transforms.RandomCrop.padding: {choices: [0, 1]}
