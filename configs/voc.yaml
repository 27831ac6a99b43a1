# ResNet-50 FPN on PASCAL VOC 2007, trainval to test. Every key is in docs/config.md.

data:
  root: data/VOCdevkit  # downloaded when absent
  train: VOC2007/trainval
  val: VOC2007/test

input:
  short_side: 600

augment:
  flip: 0.5
  multi_scale: [0.8, 0.9, 1.0, 1.1, 1.2]

model:
  backbone: resnet50.tv_in1k

anchors:
  strides: [4, 8, 16, 32, 64]
  scales: [8]  # sizes 32 to 512, one on each level
  ratios: [0.5, 1, 2]

rpn:
  box_beta: 0.111

roi_head:
  kind: mlp
  pool_size: 7

# Every anchor's prediction -> proposals
proposal:
  pre_nms_train: 2000  # on each level
  pre_nms_test: 1000
  nms_iou: 0.7
  post_nms_train: 2000
  post_nms_test: 1000

# Anchors and objects -> the RPN's training samples
anchor_target:
  samples: 256
  positive_fraction: 0.5
  positive_iou: 0.7
  negative_iou: 0.3
  border: null  # anchors that cross the border are kept

# Proposals and objects -> the head's training samples
proposal_target:
  samples: 512
  positive_fraction: 0.25
  positive_iou: 0.5
  negative_iou: 0.5

detection:
  score_threshold: 0.05
  nms_iou: 0.5
  max_detections: 100

train:
  epochs: 12
  batch_size: 8  # the learning rate scales with the batch size, and is 0.01 here
  schedule: cosine
