# The recipe of custom_large.yaml on COCO 2017, for 12 epochs. It has not been trained to the end.
# data.root holds annotations/, train2017/ and val2017/, from https://cocodataset.org/#download
base: custom_large.yaml
auto: false

data:
  root: data/coco
  train: train2017
  val: val2017

input:
  short_side: 800

detection:
  max_detections: 100

train:
  steps: 90000
  batch_size: 16
  warmup_steps: 1000
  ema: 0.9998
