# The runs that scripts/fit_planner.py reads. docs/automatic.md gives their method.
# Each run is [model, short side, minutes, steps, seconds per step, AP].
aquarium:
  image_size: [480, 640]
  train_images: 348
  val_images: 163
  classes: 7
  object_sides: [0.0262, 0.0418, 0.0547, 0.0676, 0.0809, 0.0977, 0.1211, 0.1535, 0.207, 0.3316]
  runs:
    - [custom_small, 256, null, 200, 0.507, 0.142]
    - [custom_small, 192, 5, 790, 0.318, 0.277]
    - [custom_small, 256, 5, 508, 0.496, 0.286]
    - [custom_small, 320, 5, 379, 0.654, 0.274]
    - [custom, 256, 5, 253, 0.966, 0.236]
    - [custom_small, 256, 11, 1214, 0.484, 0.340]
    - [custom_small, 320, 11, 953, 0.624, 0.359]
    - [custom, 256, 11, 567, 1.022, 0.340]
nuclei:
  image_size: [256, 256]
  train_images: 140
  val_images: 60
  classes: 1
  object_sides: [0.0195, 0.0273, 0.0352, 0.0391, 0.043, 0.0508, 0.0586, 0.0664, 0.0781, 0.0938]
  runs:
    - [custom_small, 288, null, 200, 0.422, 0.582]
    - [custom_small, 224, 5, 816, 0.313, 0.602]
    - [custom_small, 288, 5, 556, 0.461, 0.607]
    - [custom_small, 384, 5, 407, 0.616, 0.610]
    - [custom, 288, 5, 276, 0.919, 0.596]
funsd:
  image_size: [762, 1000]
  train_images: 110
  val_images: 39
  classes: 1
  object_sides: [0.0113, 0.0141, 0.0152, 0.0168, 0.0172, 0.0184, 0.0191, 0.0195, 0.0223, 0.0262]
  runs:
    - [custom_small, 320, null, 130, 0.630, 0.272]
    - [custom_small, 256, 5, 509, 0.487, 0.350]
    - [custom_small, 320, 5, 359, 0.684, 0.371]
    - [custom_small, 416, 5, 261, 0.951, 0.391]
    - [custom, 320, 5, 173, 1.336, 0.352]
