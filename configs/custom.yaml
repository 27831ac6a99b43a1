# For your own data: frcnn train PATH. docs/recipe.md says what each part gains.
# The format, splits and classes are found in the folder. The anchors and the limits are fitted to it.

auto: true  # choose the settings that you do not set, from the data and the machine: docs/automatic.md
auto_limits: true  # raise the proposal limits below if the images are crowded

input:
  short_side: 640

augment:
  flip: 0.5  # set 0 where left and right matter, as in text
  scale_jitter: [0.6, 1.6]
  color_jitter: 0.3
  mosaic: 0.5
  full_strength_epochs: 30
  plain_end: 0.15

model:
  backbone: convnext_pico.d1_in1k
  fpn_channels: 128
  normalise: true

anchors: auto

proposal:
  pre_nms_train: 600
  post_nms_train: 1000
  post_nms_test: 300
  min_objectness: 0.2

anchor_target:
  matching: nearest
  samples: 768

proposal_target:
  samples: 96
  positive_fraction: 0.5
  jittered_copies: 2
  by_object: true

roi_head:
  hidden: 512
  norm: true
  shared_box: true
  cascade: [0.6]
  cascade_min_score: 0.05
  backbone_logits: true
  iou_targets: true

mask_head:  # used with task=masks
  depth: 3
  channels: 64
  sampling_ratio: 1
  norm: true
  shared_mask: true
  samples: 24
  loss_weight: 4

detection:
  objectness_weight: 0.3
  nms_iou: 0.7
  soft_nms_sigma: 0.5

train:
  epochs: 24
  batch_size: 4
  optimizer: muon
  lr: 0.0012
  backbone_lr: 0.28
  layer_decay: 0.8
  beta2: 0.99
  warmup_steps: 50
  schedule: linear
  ema: 0.999
