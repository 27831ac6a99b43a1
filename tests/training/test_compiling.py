"""Fixed batch shapes and compiling. A CPU stands in for the GPU."""

from functools import partial

import numpy as np
import pytest
import torch

from frcnn.config.schedule import Schedule
from frcnn.config.train import Train
from frcnn.data.loader.batch_sampler import training_batches
from frcnn.models.build import build_detector
from frcnn.training import compiling
from frcnn.training import trainer as trainer_module
from frcnn.training.compiling import CompiledDetector, shape_limit
from frcnn.training.shapes import BatchShape, choose_shapes, padded_shape, plan_shapes
from frcnn.training.trainer import COMPILED, Trainer
from frcnn.utils.runtime import Runtime
from tests.helpers import random_batch, record, settings, tiny_config

CPU, CUDA = Runtime(torch.device("cpu"), "fp32"), torch.device("cuda")
WIDE, UPRIGHT = BatchShape(64, 96, 8, 2), BatchShape(96, 64, 8, 2)


def trainer(*overrides):
    torch.manual_seed(0)
    config = tiny_config(*overrides)
    return Trainer(build_detector(config, 3), config, CPU, 12, records=[record([])])


@pytest.fixture
def one_fixed_shape(monkeypatch):
    monkeypatch.setattr(trainer_module, "shape_limit", lambda settings, *_: settings.compile is not False)
    monkeypatch.setattr(trainer_module, "plan_shapes", lambda *_: [WIDE])


def test_shapes_by_hand():
    wide = [BatchShape(600, 900, 5, 0), BatchShape(600, 896, 7, 0)] * 40
    upright, crowded = [BatchShape(900, 600, 3, 1)] * 19, BatchShape(600, 900, 900, 0)
    shapes = choose_shapes([*wide, *upright, crowded], limit=8)
    assert shapes == [(600, 900, 8, 0), (900, 600, 4, 1)]
    assert choose_shapes([*wide, *upright], limit=1) == shapes[:1]
    assert padded_shape(wide[1], shapes) == shapes[0]
    for unsuited in (crowded, BatchShape(300, 400, 1, 0)):  # too large, and too much padding
        assert padded_shape(unsuited, shapes) == unsuited


def test_a_few_shapes_hold_nearly_all_batches_of_a_multi_scale_run_with_little_padding():
    rng = np.random.default_rng(0)
    sizes = [(int(side), 500)[:: rng.choice([1, 1, 1, -1])] for side in rng.integers(280, 480, 400)]
    records = [record([[0, 0, 50, 50]] * rng.geometric(0.3), size=size) for size in sizes]
    config = settings("input.short_side=600", "augment.multi_scale=[0.8,0.9,1,1.1,1.2]")
    schedule = Schedule([(0, 7500)])
    shapes = plan_shapes(records, config, schedule, limit=8)

    own = [BatchShape.of_spec(spec, False) for spec in training_batches(records, config, range(1000, 1150))]
    padded = [padded_shape(shape, shapes) for shape in own]
    assert len(shapes) <= 8 < 50 < len(set(own))
    assert np.mean([shape in shapes for shape in padded]) > 0.85
    assert sum(s.height * s.width for s in padded) < 1.1 * sum(s.height * s.width for s in own)
    schedule.replan(100, 3000)  # as a time budget does before a run is resumed
    assert plan_shapes(records, config, schedule, limit=8) == shapes


def test_only_a_long_run_on_a_gpu_or_one_that_asks_to_compile_gets_fixed_shapes():
    assert [shape_limit(Train(), CUDA, steps) for steps in (999, 1400, 7500, 90000)] == [0, 1, 7, 8]
    assert shape_limit(Train(compile=True), CUDA, 10) == shape_limit(Train(cuda_graphs=True), CUDA, 10) == 8
    assert shape_limit(Train(compile=False), CUDA, 90000) == 0
    assert shape_limit(Train(compile=True), CPU.device, 90000) == 0


@pytest.mark.parametrize(
    ("options", "triton", "capability", "processes", "expected"),
    [
        ({}, True, (7, 5), 1, [True, True]),
        ({"minutes": 20}, True, (7, 5), 1, [True, False]),
        ({"minutes": 10}, True, (7, 5), 1, [False, False]),
        ({}, True, (7, 5), 2, [False, False]),
        ({"compile": True, "minutes": 10}, True, (7, 5), 2, [True, True]),
        ({"compile": True}, None, (8, 6), 1, [False, False]),
        ({"cuda_graphs": True}, True, (6, 1), 1, [False, False]),
    ],
)
def test_which_shapes_are_compiled(options, triton, capability, processes, expected, monkeypatch):
    monkeypatch.setattr(compiling, "find_spec", lambda _: triton)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    compiled = CompiledDetector(torch.nn.Identity(), Train(**options), CUDA, [WIDE, UPRIGHT], processes)
    batch = random_batch(sizes=[(64, 64)] * 2, canvas=(64, 64))
    assert [compiled.compiles(shape.pad(batch)) for shape in (WIDE, UPRIGHT)] == expected


def test_batches_that_fit_a_fixed_shape_are_compiled_and_tuned_and_learn_the_same(
    one_fixed_shape, monkeypatch
):
    calls = []

    def compile_(function, dynamic, mode):
        def run(batch, count):
            calls.append((BatchShape.of(batch), dynamic, torch.backends.cudnn.benchmark))
            return function(batch, count)

        return run

    monkeypatch.setattr(torch, "compile", compile_)
    batches = [random_batch(0), random_batch(1, canvas=(96, 96)), random_batch(2, objects=(1, 7))]
    fixed, plain = trainer(), trainer("train.compile=false")
    assert [(fixed.step([batch])[COMPILED], fixed.was_warming_up) for batch in batches] == [
        (1, True),
        (0, False),
        (1, False),
    ]
    assert all(COMPILED not in plain.step([batch]) for batch in batches)
    assert calls == [(WIDE, False, True)] * 2 and not torch.backends.cudnn.benchmark
    torch.testing.assert_close(fixed.model.state_dict(), plain.model.state_dict())


@pytest.mark.skipif(torch.__version__ < "2.10", reason="older Dynamo cannot trace a callable NamedTuple")
def test_the_whole_pass_compiles_once_without_a_break_and_gives_the_same_gradients(
    one_fixed_shape, monkeypatch
):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    compiled, plain = trainer(), trainer("train.compile=false")
    found = compiled.step([random_batch()])
    assert found.pop(COMPILED) == 1
    torch.testing.assert_close(found, plain.step([random_batch()]))
    torch.testing.assert_close(*([p.grad for p in each.model.parameters()] for each in (compiled, plain)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled.step([random_batch(1, objects=(8, 0))])[COMPILED] == 1


@pytest.mark.parametrize("fault", ["forward", "backward", "gradient", "loss"])
def test_when_compiled_code_fails_the_step_is_repeated_uncompiled(fault, monkeypatch, caplog):
    def fail(*_):
        raise ImportError("no compiler")

    def broken(function, **options):
        def run(batch, count):
            losses = function(batch, count)
            if fault == "loss":
                return losses._replace(terms={name: 2 * loss for name, loss in losses.terms.items()})
            losses.terms["rpn_box"].register_hook(fail if fault == "backward" else lambda g: g * torch.nan)
            return losses

        return fail if fault == "forward" else run

    monkeypatch.setattr(torch, "compile", broken)
    failing, plain = trainer("train.compile=true"), trainer()
    for seed in range(2):
        assert failing.step([random_batch(seed)])[COMPILED] == 0
        plain.step([random_batch(seed)])
    assert caplog.text.count("training continues uncompiled") == 1
    torch.testing.assert_close(failing.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("optimizer", ["train.optimizer=sgd", "train.optimizer=muon"])
def test_cuda_graphs_keep_gradients_outside_their_memory_and_are_dropped_before_a_split(
    optimizer, monkeypatch
):
    modes, full = [], []

    def compile_(function, dynamic, mode):
        def run(batch, count):
            if full:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return function(batch, count)

        modes.append(mode)
        return run

    def as_on_a_gpu(model, settings, device, *rest):
        return CompiledDetector(model, settings, CUDA, *rest)

    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setattr(compiling, "_obstacle", lambda _: "")
    monkeypatch.setattr(trainer_module, "CompiledDetector", as_on_a_gpu)
    graphed, plain = trainer("train.cuda_graphs=true", optimizer), trainer(optimizer)
    addresses = [each.grad.data_ptr() for each in graphed.parameters]
    for seed in range(3):
        assert [each.grad.data_ptr() for each in graphed.parameters] == addresses
        full.extend([True] * (seed == 2))
        assert graphed.step([random_batch(seed)])[COMPILED] == (seed < 2)
        plain.step([random_batch(seed)])
    assert (modes, graphed.splits) == (["reduce-overhead"], 1)
    torch.testing.assert_close(graphed.model.state_dict(), plain.model.state_dict())
