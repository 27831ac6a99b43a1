# custom.yaml for a laptop's CPU.
base: custom.yaml

model:
  backbone: convnext_atto.d2_in1k
  fpn_channels: 80

roi_head:
  hidden: 256
  sampling_ratio: 1

mask_head:
  channels: 48
  samples: 16
