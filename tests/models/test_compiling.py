"""Quick checks that the training pass compiles. scripts/check_kernels.py compiles all of its kernels."""

from importlib.util import find_spec

import pytest
import torch

from frcnn.anchors.grid import grid_for_image
from frcnn.config import load_config
from frcnn.config.anchors import Anchors
from frcnn.models.build import build_detector
from frcnn.stages.nearest_anchors import NearestAnchorTargetLayer
from frcnn.stages.proposal import Proposals
from frcnn.stages.proposal_target import ProposalTargetLayer
from frcnn.stages.sampling import sample_by_object
from tests.helpers import TINY, random_batch

needs_triton = pytest.mark.skipif(
    not find_spec("triton") or torch.__version__ < "2.14", reason="needs Triton and PyTorch 2.14"
)


def compile_errors(function, *arguments):
    from scripts.gpu_kernels import compile_error, inductor_kernels

    kernels = inductor_kernels(function, *arguments)
    assert kernels
    return [error for kernel in kernels if (error := compile_error(kernel, 75))]


@needs_triton
def test_the_kernel_check_reports_an_index_that_overflows():
    (error,) = compile_errors(lambda keys: keys + (9 - torch.arange(36) % 9) * 2**32, torch.arange(36))
    assert "out of range for type int32" in error


@needs_triton
def test_the_stages_that_use_64_bit_keys_compile_for_a_gpu():
    batch, grid = random_batch(), grid_for_image(Anchors(strides=[16]), 64, 96)
    # With this many candidates, Inductor writes no kernel for the sort, which would take a minute to compile.
    proposal_target_layer = ProposalTargetLayer(jittered_copies=128, sampler=sample_by_object)

    def stages(grid, batch):
        anchors = NearestAnchorTargetLayer()(grid, batch.gt, batch.sizes, batch.seeds)
        proposals = Proposals(anchors.gt_boxes, None, anchors.valid, anchors.indices, {}, {})
        return proposal_target_layer(proposals, batch.gt, batch.seeds).targets.rois

    assert compile_errors(stages, grid._replace(objectness=torch.randn(2, len(grid.boxes))), batch) == []


def test_the_default_recipes_training_pass_is_one_graph_with_the_eager_gradients():
    config = load_config("custom", [*TINY, "anchors.auto=false", "anchors.strides=[16]"])
    model, batch = build_detector(config, 3), random_batch()
    batch = batch._replace(gt=batch.gt.padded_to(8, ignored_regions=2))

    def gradients(forward):
        return torch.autograd.grad(sum(forward(batch).terms.values()), list(model.parameters()))

    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(gradients(compiled), gradients(model))
