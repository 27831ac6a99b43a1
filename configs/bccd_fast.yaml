# BCCD in the least time: bccd.yaml at a smaller size, with a narrower pyramid and head.
base: bccd.yaml

input:
  short_side: 288

model:
  fpn_channels: 96

anchors: auto

roi_head:
  hidden: 512

proposal:
  pre_nms_train: 600
  post_nms_train: 600

train:
  lr: 0.02
