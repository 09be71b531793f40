# A class for every pixel. The folder holds images/a.jpg, masks/a.png and so on. Point it at yours:
#   lrsearch run studies/segmentation.yaml --set data.path=/path/to/folder
epochs: 30
data:
  name: image_masks
  path: scenes
  batch_size: 16
  size: 128
  transforms:  # masks move with their images
    - {name: RandomCrop, padding: 8}
    - RandomHorizontalFlip
model: {name: unet, channels: [16, 32, 64]}  # or {name: deeplabv3_resnet50, weights: DEFAULT}
optimizer: {name: adamw, lr: 3e-3}
monitor: valid_iou
