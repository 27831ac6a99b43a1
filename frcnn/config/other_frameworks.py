"""What frcnn calls the settings of Ultralytics and Detectron2. docs/migrating.md shows the same table."""

ULTRALYTICS = {
    "data": "data.root",
    "model": "model.backbone or train.init_from",
    "imgsz": "input.short_side and input.long_side",
    "batch": "train.batch_size",
    "time": "train.minutes",
    "lr0": "train.lr",
    "cos_lr": "train.schedule",
    "warmup_epochs": "train.warmup_steps",
    "freeze": "model.frozen_stages",
    "fliplr": "augment.flip",
    "flipud": "augment.vertical_flip",
    "degrees": "augment.rotation",
    "scale": "augment.scale_jitter",
    "close_mosaic": "augment.plain_end",
    "amp": "precision",
    "half": "precision",
    "split": "data.val",
    "conf": "detection.score_threshold",
    "iou": "detection.nms_iou",
    "max_det": "detection.max_detections",
    "project": "--out",
    "name": "--out",
    "resume": "--resume",
}
DETECTRON2 = {
    "DATASETS.TRAIN": "data.root and data.train",
    "DATASETS.TEST": "data.val",
    "DATALOADER.NUM_WORKERS": "data.workers",
    "INPUT.MIN_SIZE_TRAIN": "input.short_side and augment.multi_scale",
    "INPUT.MIN_SIZE_TEST": "input.short_side",
    "INPUT.MAX_SIZE_TRAIN": "input.long_side",
    "MODEL.WEIGHTS": "train.init_from",
    "MODEL.BACKBONE.FREEZE_AT": "model.frozen_stages",
    "MODEL.ANCHOR_GENERATOR.SIZES": "anchors.sizes",
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": "anchors.ratios",
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": "anchor_target.samples",
    "MODEL.RPN.IOU_THRESHOLDS": "anchor_target.negative_iou and anchor_target.positive_iou",
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": "proposal.pre_nms_train",
    "MODEL.RPN.POST_NMS_TOPK_TEST": "proposal.post_nms_test",
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": "proposal_target.samples",
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": "detection.score_threshold",
    "MODEL.ROI_HEADS.NMS_THRESH_TEST": "detection.nms_iou",
    "SOLVER.IMS_PER_BATCH": "train.batch_size",
    "SOLVER.BASE_LR": "train.lr",
    "SOLVER.MAX_ITER": "train.steps",
    "TEST.DETECTIONS_PER_IMAGE": "detection.max_detections",
    "OUTPUT_DIR": "--out",
}


def translation(key: str) -> str:
    """Return a sentence that gives frcnn's setting for another framework's `key`, or an empty string."""
    for framework, table in (("Ultralytics", ULTRALYTICS), ("Detectron2", DETECTRON2)):
        if key in table:
            return f" For the {framework} setting '{key}', use {table[key]}."
    return ""
