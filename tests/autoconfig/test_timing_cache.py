"""When a timing is reused, and when the machine is timed again."""

import os
import time

import pytest
import torch

from frcnn.autoconfig.planning import Timing
from frcnn.autoconfig.timing_cache import MAX_AGE, cached_timing
from frcnn.data.records import Dataset, Split
from frcnn.utils.runtime import Runtime
from tests.helpers import record, settings, write

REAL, GUESSED = Timing(0.5, 3.0, 1000, 1), Timing(0.5, 3.0, 0, 1)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "frcnn" / "timings"


def is_timed(
    *overrides, size=(100, 100), objects=1, images=1, device="cpu", precision="fp32", processes=1, result=REAL
):
    records, calls = [record([[0, 0, 9, 9]] * objects, size=size)], []
    splits = {"train": Split("train", records, [1]), "val": Split("val", records * images, [1])}
    dataset, runtime = Dataset("voc", ["a"], splits, False, []), Runtime(torch.device(device), precision)
    timing = cached_timing(
        settings(*overrides), dataset, runtime, processes, lambda: calls.append(1) or result
    )
    assert timing == result
    return bool(calls)


def test_a_timing_is_reused_for_another_length_or_rate():
    assert is_timed("train.minutes=5")
    assert not is_timed("train.minutes=20", "train.lr=0.1", "seed=3")


@pytest.mark.parametrize(
    "override", ["input.short_side=64", "train.batch_size=2", "model.fpn_channels=8", "data.workers=3"]
)
def test_a_setting_that_changes_the_speed_is_timed_anew(override):
    assert is_timed() and is_timed(override) and not is_timed()


@pytest.mark.parametrize(
    "change", [{"size": (99, 100)}, {"objects": 2}, {"images": 2}, {"precision": "bf16"}, {"processes": 2}]
)
def test_other_data_or_another_runtime_is_timed_anew(change):
    assert is_timed() and is_timed(**change)


@pytest.mark.parametrize("name", ["platform.node", "torch.get_num_threads"])
def test_another_machine_is_timed_anew(name, monkeypatch):
    assert is_timed()
    monkeypatch.setattr(name, lambda: 999)
    assert is_timed()


def test_a_gpu_is_timed_anew_when_another_program_has_taken_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    timed = []
    for free in (7.6, 7.5, 3.0):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (int(free * 2**30), 8 << 30))
        timed.append(is_timed(device="cuda"))
    assert timed == [True, False, True]


def test_a_guess_is_not_remembered():
    assert is_timed(result=GUESSED) and is_timed()


def test_an_old_timing_is_not_used_and_is_deleted(cache):
    assert is_timed() and is_timed("train.batch_size=2")
    for file in cache.iterdir():
        os.utime(file, (time.time() - MAX_AGE - 1,) * 2)
    assert is_timed()
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("content", ["", "[1, 2]", "null", '["a", "b", "c", "d"]', "[0, 0, 0, 0]"])
def test_a_damaged_file_is_replaced(content, cache):
    assert is_timed()
    write(next(cache.iterdir()), content)
    assert is_timed() and not is_timed()


def test_a_cache_that_cannot_be_written_is_ignored(cache):
    write(cache.parent, "a file where the folder should be")
    assert is_timed() and is_timed()
