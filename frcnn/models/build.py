"""From a config to its kind of detector."""

from frcnn.config import Config
from frcnn.models.detector import Detector
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.retinanet import RetinaNet


def detector_class(config: Config) -> type[FasterRCNN] | type[RetinaNet]:
    return RetinaNet if config.model.detector == "retinanet" else FasterRCNN


def build_detector(config: Config, classes: int, load_pretrained: bool = True) -> Detector:
    """Pass `load_pretrained=False` when saved weights will replace the initial ones."""
    return detector_class(config)(config, classes, load_pretrained)
