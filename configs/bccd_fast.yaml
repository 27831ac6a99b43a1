# BCCD in a fraction of the time: fitted anchors, which need no stride-4 level, and a narrower network.
base: bccd.yaml

anchors: auto

model:
  fpn_channels: 128

roi_head:
  hidden: 512

proposal:
  pre_nms_train: 1000
  post_nms_train: 1000
  post_nms_test: 300

train:
  lr: 0.02
