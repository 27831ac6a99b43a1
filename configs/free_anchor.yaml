# RetinaNet that learns which anchors match: python tools/train.py configs/free_anchor.yaml data.root=PATH
base: retinanet.yaml

anchor_target:
  matching: free_anchor
