"""Running out of a GPU's memory, and Apple's GPU, simulated on a CPU."""

import platform
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from frcnn.config import load_config
from frcnn.data.records import Dataset, Split
from frcnn.inference.memory import within_memory
from frcnn.models.build import build_detector
from frcnn.models.parts import Parts
from frcnn.training import timing, trial, validation
from frcnn.training.faults import resumable
from frcnn.training.loop import train
from frcnn.training.optimizer import step_unless
from frcnn.training.trainer import Trainer, split_batch
from frcnn.utils import memory, mps_check, runtime
from frcnn.utils.errors import RunStopped, UserError
from frcnn.utils.progress import silent
from frcnn.utils.runtime import Runtime, choose_runtime
from tests.helpers import TINY, random_batch, record, settings, tiny_config

CPU = Runtime(torch.device("cpu"), "fp32")


def trainer_with_room_for(images, *overrides):
    """Memory runs out late in the backward pass, when most gradients have been added to."""
    torch.manual_seed(0)
    config = tiny_config("train.batch_size=4", *overrides)
    trainer, sizes = Trainer(build_detector(config, 3), config, CPU, 10), []

    def check(gradient):
        if sizes[-1] > images:
            raise torch.OutOfMemoryError("CUDA out of memory")

    trainer.model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0].images)))
    trainer.parameters[0].register_hook(check)
    return trainer


def test_a_step_that_runs_out_of_memory_is_the_step_with_more_accumulation():
    batch = random_batch(sizes=[(64, 96)] * 4, objects=(4, 2, 1, 3))
    tight, planned = trainer_with_room_for(1), trainer_with_room_for(1, "train.accumulate=4")
    torch.testing.assert_close(tight.step([batch]), planned.step(split_batch(batch, 4)), atol=0, rtol=0)
    torch.testing.assert_close(tight.model.state_dict(), planned.model.state_dict(), atol=0, rtol=0)

    resumed = trainer_with_room_for(4)
    resumed.load_state_dict(tight.state_dict())
    assert resumed.splits == 4
    with pytest.raises(torch.OutOfMemoryError):
        trainer_with_room_for(0).step([batch])


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "MPS backend out of memory (MPS allocated: 9.02 GB)",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        "FIND was unable to find an engine to execute this computation",
        "GET was unable to find an engine to execute this computation after trying 5 plans.",
        "Unable to find a valid cuDNN algorithm to run convolution",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes.",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes.",
    ],
)
def test_training_and_inference_know_each_wording_of_out_of_memory(message, tmp_path):
    with pytest.raises(RunStopped, match="Out of memory"), resumable(tmp_path, distributed=False):
        raise RuntimeError(message)
    with pytest.raises(UserError, match="not enough memory for photo"), within_memory("photo"):
        raise RuntimeError(message)


def test_other_errors_are_not_taken_for_out_of_memory():
    assert not memory.is_out_of_memory(RuntimeError("CUDA error: device-side assert triggered"))
    assert not memory.is_out_of_memory(UserError("There is no file 'out of memory.jpg'."))


@pytest.mark.parametrize(
    ("system", "release", "earlier", "expected"),
    [
        ("Windows", "11", 1.0, [0.7125]),
        ("Linux", "5.15.153.1-microsoft-standard-WSL2", 1.0, [0.7125]),
        ("Windows", "11", 0.5, [0.5]),
        ("Linux", "6.8.0-generic", 1.0, []),
    ],
)
def test_under_windows_training_is_limited_to_the_free_memory(
    system, release, earlier, expected, monkeypatch
):
    limits = []
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr(trial, "choose_runtime", lambda _: Runtime(torch.device("cuda", 0), "bf16"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (5 << 30, 8 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 1 << 30)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: earlier)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: limits.append(share))
    trial.working_runtime(settings())
    assert limits == pytest.approx(expected)


@pytest.mark.parametrize("processes", [1, 2])
def test_the_memory_probe_holds_back_a_margin_and_the_gradient_buckets(processes, monkeypatch):
    trainer, held, during_step = trainer_with_room_for(2), [], []

    def empty(size, **options):
        held.append((size, weakref.ref(tensor := torch.zeros(1))))
        return tensor

    monkeypatch.setattr(timing, "torch", SimpleNamespace(empty=empty, uint8=torch.uint8, cuda=torch.cuda))
    monkeypatch.setattr(timing, "available_gpu_memory", lambda _: 10_000)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 9_000)
    trainer.model.register_forward_hook(lambda *_: during_step.append(held[0][1]() is not None))
    batch = random_batch(sizes=[(64, 96)] * 4, objects=(4, 2, 1, 3))

    assert timing.fit_into_memory(trainer, batch, processes) == 8_000
    buckets = 4 * sum(each.numel() for each in trainer.parameters) + timing.NCCL_BYTES
    assert held[0][0] == 1_000 + (processes - 1) * buckets
    assert (during_step, trainer.splits) == ([True] * 3, 2)


def test_a_validation_that_runs_out_of_memory_goes_on_image_by_image(devkit, tmp_path, monkeypatch):
    def follow(engine, *args, plain=validation.follow_objects):
        if engine.config.eval.batch_size > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return plain(engine, *args)

    monkeypatch.setattr(validation, "follow_objects", follow)
    config = tiny_config(f"data.root={devkit / 'VOC2007'}", "train.steps=1", "eval.batch_size=8")
    assert train(config, tmp_path).metrics.exists()


def test_the_batch_that_is_fitted_to_memory_has_the_largest_canvas_and_the_most_objects():
    records = [record([[0, 0, 5, 5]] * 30, size=(60, 100)), record([[0, 0, 5, 5]], size=(90, 60))]
    batch = timing.largest_shape(records, tiny_config("augment.multi_scale=[1,2]")).pad(random_batch())
    assert (batch.images.shape, batch.gt.boxes.shape) == ((2, 192, 224, 3), (2, 30, 4))
    assert batch.gt.valid.sum() == 6


@pytest.mark.parametrize(("error", "fits"), [(RuntimeError("no kernel"), 1), (torch.OutOfMemoryError(), 0)])
def test_a_failed_timing_does_not_end_a_run_on_a_gpu(error, fits, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(timing, "_measure", fail)
    dataset = Dataset("voc", ["a"], {"val": Split("val", [record([])], [1])}, False, [])
    guess = timing.measure(settings(), dataset, Runtime(torch.device("meta"), "fp32"), Parts(), 1, silent)
    assert guess.step > 0 and guess.accumulate == fits


def test_apples_gpu_is_chosen_only_if_it_passes_the_check_and_a_trial_step(monkeypatch):
    if torch.backends.mps.is_available():
        pytest.skip("this needs a machine on which Apple's GPU fails")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_runtime(settings()).device.type == "cpu"
    with pytest.raises(UserError, match="fails a check"):
        choose_runtime(settings("device=mps"))

    monkeypatch.setattr(runtime, "mps_fault", lambda: "")
    assert choose_runtime(settings()) == (torch.device("mps"), "fp32")
    assert trial.working_runtime(tiny_config("device=auto")) == CPU
    assert trial._fault(tiny_config(), CPU) == ""
    assert len(mps_check._unusual_operators(CPU.device)) == 9


def test_no_tensor_is_float64_which_apples_gpu_lacks():
    class Types(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            seen.update(each.dtype for each in tree_leaves(result) if isinstance(each, torch.Tensor))
            return result

    config, batch, seen = load_config("custom", TINY), random_batch(), set()
    trainer = Trainer(build_detector(config, 3), config, CPU, 10)
    with Types():
        trainer.step([batch])
        trainer.saved_model.eval().trace(batch.images, batch.sizes)
    assert torch.float32 in seen and torch.float64 not in seen


def test_an_optimiser_that_is_not_fused_skips_a_bad_step_too():
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer, weight.grad = torch.optim.SGD([weight], 0.5, fused=False), torch.ones(1)
    for skip, expected in ((True, 1), (False, 0.5)):
        step_unless(optimizer, torch.tensor(skip))
        assert weight.item() == expected
