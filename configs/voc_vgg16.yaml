# The paper's network: VGG16 with its pretrained fc6 and fc7, and 9 anchors on one map.
base: voc.yaml

augment:
  multi_scale: [1.0]

model:
  backbone: vgg16.tv_in1k
  fpn: false

anchors:
  strides: [16]
  scales: [8, 16, 32]  # sizes 128, 256 and 512
  ratios: [0.5, 1, 2]
  center_offset: 0.5

rpn:
  channels: 512

roi_head:
  kind: vgg
  box_beta: 1.0

proposal:
  pre_nms_train: 12000
  pre_nms_test: 6000
  post_nms_train: 2000
  post_nms_test: 300

anchor_target:
  samples: 256
  border: 0  # anchors that cross the border are ignored

proposal_target:
  samples: 128

detection:
  score_threshold: 0.0
  nms_iou: 0.3

train:
  epochs: 7
  batch_size: 4
  lr: 0.004
  weight_decay: 0.0005
  schedule: step
  decay_at: [0.714]  # after 5 epochs
