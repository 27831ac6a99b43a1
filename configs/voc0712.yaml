# ResNet-50 FPN on VOC 2007 and 2012 trainval, scored on VOC 2007 test.
base: voc.yaml

data:
  train: [VOC2007/trainval, VOC2012/trainval]

train:
  steps: 18000
  batch_size: 16
  schedule: step
