# ResNet-50 FPN on COCO 2017, with the standard 1x schedule.
# data.root holds annotations/, train2017/ and val2017/, from https://cocodataset.org/#download

data:
  root: data/coco
  train: train2017
  val: val2017

input:
  short_side: 800  # with the long side at most 1333

augment:
  flip: 0.5
  multi_scale: [0.8, 0.84, 0.88, 0.92, 0.96, 1.0]  # short sides 640 to 800

model:
  backbone: resnet50.tv_in1k

rpn:
  box_beta: 0

roi_head:
  box_beta: 0

proposal:
  pre_nms_train: 2000
  pre_nms_test: 1000
  post_nms_train: 1000
  post_nms_test: 1000

detection:
  max_detections: 100

train:
  steps: 90000
  batch_size: 16  # the learning rate scales with the batch size, and is 0.02 here
  warmup_steps: 1000
  schedule: step  # ×0.1 at steps 60,000 and 80,000
