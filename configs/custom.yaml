# For your own VOC, COCO or YOLO data: python tools/train.py configs/custom.yaml data.root=PATH
# The format, splits and classes are found in the folder. The anchors and the limits are fitted to it.

input:
  short_side: 800

augment:
  flip: 0.5  # set 0 where left and right matter, as in text

anchors: auto

model:
  backbone: resnet50.tv_in1k

# Small datasets have rare classes and crowded images, so give the box as much training as it can get.
roi_head:
  shared_box: true

proposal_target:
  positive_fraction: 0.5

train:
  epochs: 24
  batch_size: 4
  lr: 0.01
