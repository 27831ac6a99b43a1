# RetinaNet with IoU matching and the focal loss: python tools/train.py configs/retinanet.yaml data.root=PATH

input:
  short_side: 800

augment:
  flip: 0.5  # set 0 where left and right matter, as in text

model:
  detector: retinanet
  backbone: resnet50.tv_in1k
  fpn_top: conv

anchors:
  auto: true  # the paper's anchors, below, are kept unless anchors fitted to the data match more objects
  strides: [8, 16, 32, 64, 128]
  octave_base_scale: 4
  scales_per_octave: 3

anchor_target:
  matching: iou
  positive_iou: 0.5
  negative_iou: 0.4

train:
  epochs: 24
  batch_size: 4
  lr: 0.005
