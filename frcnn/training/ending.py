"""The last words of a run: its weights, their score, and what to do next."""

import json
import shlex

from frcnn.weights.run_folder import RunFolder


def ending(run: RunFolder, from_python: bool) -> str:
    """The commands cannot pass a caller's own data, transform or parts, so then none is offered."""
    metrics = json.loads(run.metrics.read_bytes())
    lines = [f"The weights are {run.weights}: {_scores(metrics)} on {metrics['split']}."]
    if run.best_scores.exists():
        state = json.loads(run.best_scores.read_bytes())
        best, last = state["best"], state["validations"][-1]
        if best["step"] != last["step"]:
            lines.append(
                f"Those are the last. {run.best_weights}, from step {best['step']}, scored {_scores(best)}. "
                "That is too high, as those images picked it."
            )
    folder = shlex.quote(str(run.path))
    commands = {
        f"predict {folder} IMAGES": "detect in your own images",
        f"explain {folder}": "see what it misses, and why",
        f"export {folder}": "write it as ONNX",
        f"train {folder} train.minutes=60": "train it for longer",
    }
    width = max(map(len, commands))
    if not from_python:
        lines += ["Next:", *(f"  frcnn {words:{width}}  # {use}" for words, use in commands.items())]
    return "\n".join(lines)


def _scores(metrics: dict[str, float | None]) -> str:
    if metrics["ap"] is None:
        return "no objects to score"
    return f"AP {metrics['ap']:.3f} and AP50 {metrics['ap50']:.3f}"
