# A narrow ResNet-18 FPN for the shapes that scripts/draw_demo_data.py draws. It trains in minutes on a CPU.

data:
  root: data/demo

input:
  short_side: 192

model:
  backbone: resnet18.tv_in1k
  fpn_channels: 64

anchors: auto

roi_head:
  hidden: 256

proposal:
  pre_nms_train: 400
  pre_nms_test: 400
  post_nms_train: 400
  post_nms_test: 200

proposal_target:
  samples: 96

train:
  epochs: 2
  batch_size: 2
  lr: 0.01
  warmup_steps: 30
