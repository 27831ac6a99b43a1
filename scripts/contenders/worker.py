"""The process that runs one framework for scripts/benchmark.py. It imports no other framework."""

import importlib
import json
import os
import resource
import sys
import time
from collections.abc import Callable

import torch

from scripts.contenders.counting import count
from scripts.contenders.task import Task


def seconds(work: Callable[[], object], task: Task) -> float:
    start = time.perf_counter()
    work()
    task.wait()
    return time.perf_counter() - start


def peak_megabytes(task: Task) -> float:
    if task.on_gpu:
        return torch.cuda.max_memory_allocated(task.device) / 1e6
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    )


def main(name: str, path: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the answers
    task = Task(**torch.load(path, weights_only=True))
    torch.manual_seed(0)
    contender = importlib.import_module(f"scripts.contenders.with_{name}").Contender(task)
    learning = sum(parameter.numel() for parameter in contender.model.parameters() if parameter.requires_grad)
    requests: dict[str, Callable[[], object]] = {
        "about": lambda: {"torch": torch.__version__, "learning": learning},
        "train": lambda: seconds(contender.train, task),
        "infer": lambda: seconds(contender.infer, task),
        "memory": lambda: peak_megabytes(task),
        "counts": lambda: count(getattr(contender, "train_as_on_a_gpu", contender.train)),
        "profile": lambda: contender.profile(),
    }
    for line in sys.stdin:
        print(json.dumps(requests[line.strip()]()), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
