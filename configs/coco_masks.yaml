# Mask R-CNN (He et al., 2017): ResNet-50 FPN on COCO 2017, with the standard 1x schedule.
base: coco.yaml
task: masks

mask_head:
  depth: 4
  channels: 256
  pool_size: 14  # the masks have 28×28 cells
