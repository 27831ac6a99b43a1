# ResNet-18 FPN on the BCCD blood cells, trainval to test. Small enough for a CPU.

data:
  root: data/BCCD  # downloaded when absent
  train: trainval
  val: test

input:
  short_side: 384

model:
  backbone: resnet18.tv_in1k

# The run is short and most cells are red cells. More foreground RoIs and one box regressor help the rare classes.
roi_head:
  shared_box: true

proposal_target:
  samples: 128
  positive_fraction: 0.5

train:
  epochs: 3  # 438 steps
  batch_size: 2
  lr: 0.01
  warmup_steps: 50

eval:
  every: 0
