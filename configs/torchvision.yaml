# torchvision's fasterrcnn_resnet50_fpn, with only the settings that differ from frcnn's defaults.
# A state dict of that model opens with these settings, and then gives torchvision's detections.

input:
  short_side: 800
  resize: torchvision

model:
  backbone: resnet50.tv_in1k
  norm_eps: 0

anchors: torchvision

roi_head:
  aligned: false

proposal:
  from_padding: true
