# ResNet-18 FPN on the BCCD blood cells, trainval to test. Small enough for a CPU.

data:
  root: data/BCCD  # downloaded when absent
  train: trainval
  val: test

input:
  short_side: 384

model:
  backbone: resnet18.tv_in1k

proposal_target:
  samples: 128

train:
  epochs: 3  # 438 steps
  batch_size: 2
  lr: 0.01
  warmup_steps: 50

eval:
  every: 0
