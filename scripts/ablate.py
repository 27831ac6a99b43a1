"""Trains each variant of a recipe on each dataset, and prints their AP beside the first variant's.

Rows are appended to a CSV file as they arrive, and a run that has its row is not repeated.
scripts/ablations.yaml is the plan behind docs/recipe.md.
"""

import argparse
import csv
import json
import multiprocessing
import statistics
import tempfile
import time
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import yaml

import frcnn

COLUMNS = ("variant", "dataset", "seed", "ap", "ap50", "voc07_map", "seconds")


class Run(NamedTuple):
    variant: str
    dataset: str
    seed: int
    config: str
    overrides: list[str]
    rescorings: dict[str, str]  # variants that need no training of their own


def train(run: Run) -> list[dict[str, Any]]:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        out = frcnn.train(run.config, *run.overrides, f"seed={run.seed}", out=Path(folder, "run"))
        shared = run._asdict() | {"seconds": time.perf_counter() - start}
        rows = [shared | json.loads((out / "metrics.json").read_text())]
        for name, changes in run.rescorings.items():
            rows.append(shared | {"variant": name} | frcnn.evaluate(out, *changes.split()))
    return [
        {key: round(row[key], 4) if isinstance(row[key], float) else row[key] for key in COLUMNS}
        for row in rows
    ]


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def summary(rows: list[dict[str, str]], variants: list[str], datasets: list[str]) -> str:
    """Return a table of the mean AP over the seeds, with each variant's mean difference from the first."""
    scores = defaultdict(list)
    for row in rows:
        scores[row["variant"], row["dataset"]].append(float(row["ap"]))
    means = {key: statistics.mean(values) for key, values in scores.items()}
    lines = [f"{'':28}" + "".join(f"{name:>10}" for name in (*datasets, "change"))]
    for variant in variants:
        shared = [name for name in datasets if (variant, name) in means and (variants[0], name) in means]
        changes = [means[variant, name] - means[variants[0], name] for name in shared]
        cells = [
            f"{means[variant, name]:10.3f}" if (variant, name) in means else " " * 10 for name in datasets
        ]
        lines.append(
            f"{variant:28}{''.join(cells)}" + (f"{statistics.mean(changes):+10.3f}" if changes else "")
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "plan", type=Path, help="YAML with `config`, and overrides by name in `datasets` and `variants`"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for every run")
    parser.add_argument("--data", type=Path, default=Path("data"), help="stands for {data} in the plan")
    parser.add_argument("--rows", type=Path, default=Path("ablation.csv"))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--processes", type=int, default=1)
    args = parser.parse_intermixed_args()
    plan = yaml.safe_load(args.plan.read_text())
    if not args.rows.exists():
        args.rows.write_text(",".join(COLUMNS) + "\n")
    done = {(row["variant"], row["dataset"], int(row["seed"])) for row in read_rows(args.rows)}
    runs = [
        Run(
            variant,
            dataset,
            seed,
            plan["config"],
            [word.replace("{data}", str(args.data)) for word in words],
            rescorings,
        )
        for seed in range(args.seeds)
        for variant, changes in plan["variants"].items()
        for rescorings in [plan.get("rescorings", {}) if variant == next(iter(plan["variants"])) else {}]
        for dataset, settings in plan["datasets"].items()
        if (variant, dataset, seed) not in done
        for words in [[*plan.get("all", "").split(), *settings.split(), *changes.split(), *args.overrides]]
    ]
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        for future in as_completed([pool.submit(train, run) for run in runs]):
            if error := future.exception():
                traceback.print_exception(error, limit=-6)
                continue
            with args.rows.open("a", newline="") as file:
                csv.DictWriter(file, COLUMNS).writerows(future.result())
    print(
        summary(
            read_rows(args.rows), [*plan["variants"], *plan.get("rescorings", {})], list(plan["datasets"])
        )
    )


if __name__ == "__main__":
    main()
