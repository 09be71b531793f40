# Inception v3 with ImageNet weights and a new head, on a folder of photos with a folder per breed
# (such as Stanford Dogs). It wants a GPU. Point it at your photos:
#   lrsearch run studies/dog_breeds.yaml --set data.path=/path/to/photos
epochs: 20
data:
  name: image_folder
  path: dog_breeds  # dog_breeds/beagle/1.jpg, or dog_breeds/train/beagle/1.jpg and so on
  batch_size: 32
  transforms:
    - {name: Resize, size: 342}  # done once, and cached
    - {name: RandomResizedCrop, size: 299, scale: [0.5, 1]}
    - RandomHorizontalFlip
  valid_transforms:
    - {name: Resize, size: 342}
    - {name: CenterCrop, size: 299}
model:
  name: inception_v3
  weights: DEFAULT
  head: {hidden: 1024, dropout: 0.5}
  backbone_lr_scale: 0.1  # or freeze_backbone: true, to train the head alone
optimizer: {name: sgd, lr: 1e-2, momentum: 0.9}
loss: {name: nll, aux_weight: 0.4}  # with nll, the model ends in a log-softmax
monitor: valid_accuracy
search:
  strategy: greedy
  gammas: [0.5, 1, 2]
  patience: 5
