# The FreeAnchor paper's ResNet-50 recipe on COCO 2017. Add anchor_target.matching=iou for its RetinaNet.
# data.root holds annotations/, train2017/ and val2017/, from https://cocodataset.org/#download
base: free_anchor.yaml

data:
  root: data/coco
  train: train2017
  val: val2017

anchors: retinanet

free_anchor:
  bag_size: 50

proposal:
  pre_nms_test: 1000

detection:
  max_detections: 100

train:
  steps: 90000
  batch_size: 16
  lr: 0.01
  schedule: step  # ×0.1 at steps 60,000 and 80,000
  clip_norm: 35
