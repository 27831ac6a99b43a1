# custom.yaml for a GPU. The backbone is pretrained on ImageNet-12k.
base: custom.yaml

model:
  backbone: convnext_tiny.in12k_ft_in1k
  fpn_channels: 256

proposal_target:
  samples: 256

roi_head:
  hidden: 1024

mask_head:
  depth: 4
  channels: 192
  samples: 64

train:
  lr: 0.0008
  backbone_lr: 0.2
