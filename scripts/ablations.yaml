# python scripts/ablate.py scripts/ablations.yaml --data FOLDER
# Each variant changes one part of custom.yaml. None of these splits is one that a figure is reported on.
# nuclei_train is the nuclei without their validation labels. voc600 is the first 600 images of VOC07's train
# split, as 300 to train on and 300 to validate on.
config: custom
all: train.batch_size=2 eval.every=0 eval.pictures=0 model.backbone=convnext_pico.d1_in1k
datasets:
  aquarium: data.root={data}/aquarium data.val=test input.short_side=320 train.steps=700
  bccd: data.root={data}/bccd data.train=train data.val=val input.short_side=384 train.steps=438
  nuclei: data.root={data}/nuclei_train data.holdout=0.3 input.short_side=256 train.steps=300
  voc: data.root={data}/voc600 input.short_side=288 train.steps=450
variants:
  custom: ""
  iou_matching: anchor_target.matching=iou anchor_target.samples=256
  no_backbone_logits: roi_head.backbone_logits=false
  no_cascade: roi_head.cascade=[]
  no_iou_targets: roi_head.iou_targets=false
  no_norms: model.normalise=false roi_head.norm=false
  random_rois: proposal_target.jittered_copies=0 proposal_target.by_object=false
  one_lr: train.lr=0.0002 train.backbone_lr=1 train.layer_decay=1
  adamw: train.optimizer=adamw
  cosine: train.schedule=cosine
  no_ema: train.ema=null
rescorings:  # of the first variant's weights
  no_objectness: detection.objectness_weight=0
  no_soft_nms: detection.soft_nms_sigma=null detection.nms_iou=0.5
