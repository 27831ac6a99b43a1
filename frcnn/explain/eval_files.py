"""Writing the output folder of `frcnn eval`."""

from collections.abc import Sequence
from pathlib import Path

from frcnn.data.records import Split
from frcnn.evaluation.metrics import Metrics
from frcnn.evaluation.result_files import coco_results, devkit_files
from frcnn.predict.drawing import draw_examples
from frcnn.structures.instances import Instances
from frcnn.utils.outputs import Outputs

EVAL_FILES = (
    "metrics.json",
    "detections.json",
    "results/comp4_det_*.txt",
    "results/Task1_*.txt",
    "pictures/[0-9][0-9].jpg",
)


def write_eval_files(
    outputs: Outputs,
    folder: Path,
    metrics: Metrics,
    split: Split,
    results: Sequence[Instances],
    classes: Sequence[str],
    pictures: int,
) -> None:
    """Write the metrics, the detections in COCO's and VOC's formats, and `pictures` example images."""
    outputs.write_json(folder / "metrics.json", metrics)
    outputs.write(folder / "detections.json", coco_results(split, results, classes))
    for name, lines in devkit_files(split, results, classes):
        outputs.write(folder / "results" / name, lines)
    for number, picture in enumerate(draw_examples(split.records, results, classes, pictures), start=1):
        with outputs.writing(folder / "pictures" / f"{number:02}.jpg") as scratch:
            picture.save(scratch, quality=90)
