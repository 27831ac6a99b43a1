# Fine-tunes torchvision's COCO detector on your data: python tools/train.py configs/from_coco.yaml data.root=PATH
# Classes that have a COCO name keep their weights. Add anchors=auto if your objects are tiny or slender.
base: torchvision.yaml

proposal:
  from_padding: false  # so that a batch's padding does not change what is learnt

train:
  init_from: data/fasterrcnn_resnet50_fpn_coco-258fb6c6.pth  # downloaded when absent
  epochs: 12
  batch_size: 4
  lr: 0.005
