# ResNet-101 up to conv4, with conv5 as the RoI head, under the classic settings.
base: voc_vgg16.yaml

model:
  backbone: resnet101.tv_in1k

roi_head:
  kind: conv5

train:
  weight_decay: 0.0001
