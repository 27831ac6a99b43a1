"""Kills a training at 20 random moments, and compares its final weights with an unbroken run's."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors.torch import load_file

from scripts.stress.common import DEMO, ROOT, SMALL, demo_data

KILLS = 20


def kill_once(command: list[str], run: Path, in_a_save: bool, rng: random.Random) -> bool:
    """Start or resume the run and kill it. Return whether the kill left a file half written."""

    def marks(pattern: str) -> set[tuple[Path, int]]:
        return {(path, path.stat().st_ino) for path in run.glob(pattern)}

    def partial() -> set[Path]:
        return set(run.glob("**/.*.partial"))

    configs = marks("config.yaml")
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while marks("config.yaml") == configs and process.poll() is None:  # Every start rewrites that file.
        time.sleep(0.005)
    time.sleep(rng.uniform(0, 1.5))
    stale = partial()
    while in_a_save and partial() <= stale and process.poll() is None:
        stale &= partial()
    process.kill()
    if process.wait() != -9:
        sys.exit(f"A restart ended by itself, with status {process.returncode}.")
    return bool(partial() - stale)


def main(scratch: Path) -> None:
    overrides = [
        *SMALL,
        demo_data(scratch / "data"),
        "train.steps=900",
        "train.ema=0.99",
        "augment.color_jitter=0.2",
    ]
    command = [sys.executable, str(ROOT / "tools/train.py"), str(DEMO), *overrides, "--resume", "--out"]
    killed, whole, rng = scratch / "killed", scratch / "whole", random.Random(0)
    restart = [*command, str(killed), "train.checkpoint_minutes=0.004"]

    in_saves = sum(kill_once(restart, killed, number % 3 == 0, rng) for number in range(KILLS))
    for last in (restart, [*command, str(whole)]):
        subprocess.run(last, check=True, stdout=subprocess.DEVNULL)

    got, expected = (load_file(run / "model.safetensors") for run in (killed, whole))
    same = all(got[key].equal(tensor) for key, tensor in expected.items())
    resumed = [
        line.split()[-1].rstrip(".")
        for line in (killed / "train.log").read_text().splitlines()
        if "Resuming" in line
    ]
    print(f"{KILLS} kills, {in_saves} of them during a save. Resumed after steps {', '.join(resumed)}.")
    print(f"The final weights are {'identical' if same else 'DIFFERENT'}.")
    sys.exit(not (same and in_saves))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
