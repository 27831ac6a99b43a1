# All of VOC 2007 on two CPU cores: a small ConvNeXt at a small size, official train to official val.
# Its score is not comparable with trainval-to-test figures. docs/recipe.md has it.

data:
  root: data/VOCdevkit  # downloaded when absent
  train: VOC2007/train
  val: VOC2007/val

input:
  short_side: 288

augment:
  flip: 0.5
  scale_jitter: [0.8, 1.4]
  color_jitter: 0.2

model:
  backbone: convnext_pico.d1_in1k
  frozen_stages: 2
  fpn_channels: 128

anchors:
  strides: [8, 16, 32]
  sizes: [[20, 34], [56, 90], [144, 230]]

roi_head:
  hidden: 512
  shared_box: true

proposal:
  pre_nms_train: 500
  pre_nms_test: 500
  post_nms_train: 500
  post_nms_test: 200

proposal_target:
  samples: 96

detection:
  score_threshold: 0.01

train:
  epochs: 4
  batch_size: 4
  optimizer: adamw
  lr: 0.00015
  warmup_steps: 100

eval:
  every: 0
