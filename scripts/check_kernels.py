"""Check that every kernel of a recipe's compiled training pass compiles for NVIDIA GPUs. No GPU is needed.

    python -m scripts.check_kernels [RECIPE ...]

The model is traced on the CPU, so this shows neither the speed nor the results of the kernels. On a real GPU,
Inductor fuses some operators differently, and autocast keeps a few more of them in float32.
"""

import argparse
import sys
import time
from unittest.mock import patch

import torch

from frcnn.config import load_config
from frcnn.models.build import build_detector
from frcnn.stages import matching
from frcnn.structures.batch import Batch
from frcnn.structures.padded import PaddedInstances
from scripts.gpu_kernels import Kernel, compile_error, inductor_kernels

# The compute capabilities that train in each type: T4 in float16, and A100 and H100 in bfloat16.
GPUS = {torch.float16: [75], torch.bfloat16: [80, 90]}
IMAGES, HEIGHT, WIDTH, OBJECTS, CLASSES = 2, 256, 320, 16, 20


def training_kernels(recipe: str, dtype: torch.dtype) -> list[Kernel]:
    """Return the kernels of the forward and backward passes of `recipe`, under autocast to `dtype`."""
    model = build_detector(load_config(recipe, []), CLASSES, load_pretrained=False)
    gt = PaddedInstances.ground_truth(torch.zeros(IMAGES, 1, 4), torch.zeros(IMAGES, 1, dtype=torch.long))
    images = torch.zeros(IMAGES, HEIGHT, WIDTH, 3, dtype=torch.uint8)
    sizes, seeds = torch.tensor([[HEIGHT, WIDTH]] * IMAGES), torch.arange(IMAGES)
    batch = Batch(images, sizes, seeds, gt.padded_to(OBJECTS, ignored_regions=4))
    with torch.autocast("cpu", dtype), patch.object(matching, "CPU_PAIRS", matching.GPU_PAIRS):
        return inductor_kernels(model, batch, torch.tensor(2.0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipes", nargs="*", default=["custom", "voc"], help="default: custom and voc")
    failures = 0
    for recipe in parser.parse_args().recipes:
        for dtype, capabilities in GPUS.items():
            start = time.process_time()
            kernels = training_kernels(recipe, dtype)
            seconds = time.process_time() - start
            print(f"{recipe}, {dtype}: {len(kernels)} distinct kernels, written in {seconds:.0f} CPU seconds")
            for capability in capabilities:
                errors = [error for kernel in kernels if (error := compile_error(kernel, capability))]
                print(
                    *errors,
                    f"  sm_{capability}: {len(errors)} kernels failed to compile",
                    sep="\n",
                    flush=True,
                )
                failures += len(errors)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
