# The recipe of custom_large.yaml on PASCAL VOC 2007, trainval to test. It has not been trained to the end.
base: custom_large.yaml
auto: false

data:
  root: data/VOCdevkit  # downloaded when absent
  train: VOC2007/trainval
  val: VOC2007/test

input:
  short_side: 600

train:
  epochs: 12
  batch_size: 8
  warmup_steps: 250
