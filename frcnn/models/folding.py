"""Folding each frozen BatchNorm into the convolution before it.

A frozen norm multiplies and shifts each channel by constants. Applied to the kernel and the bias, that
saves a pass over the activations in each direction and their copy in memory. The parameters, their
gradients and the state dict stay as they are.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from frcnn.models.fast_conv import FastConv
from frcnn.models.graph import graph_nodes


class FoldedConv(FastConv):
    scale: Tensor
    shift: Tensor

    def forward(self, x: Tensor) -> Tensor:
        bias = self.shift if self.bias is None else self.bias * self.scale + self.shift
        return self._conv_forward(x, self.weight * self.scale[:, None, None, None], bias)


class FoldedNorm(nn.BatchNorm2d):
    """Keeps the norm's tensors, and applies only the dropout and activation that timm puts in some norms."""

    partner: list[FoldedConv]  # in a list, so that it is not this module's child as well

    def forward(self, x: Tensor) -> Tensor:
        for child in self.children():
            x = child(x)
        return x

    def refresh(self) -> None:
        assert self.running_mean is not None and self.running_var is not None
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        self.partner[0].register_buffer("scale", scale, persistent=False)
        self.partner[0].register_buffer("shift", self.bias - self.running_mean * scale, persistent=False)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.refresh()


def fold_frozen_norms(model: nn.Module, probe: Callable[[], Sequence[Tensor]]) -> None:
    """`probe` runs the model once, on an input that requires a gradient, and returns its outputs."""
    for conv, norm in list(_pairs(model, probe)):
        conv.__class__, norm.__class__ = FoldedConv, FoldedNorm
        norm.partner = [conv]
        norm.refresh()


def set_eps(norm: nn.BatchNorm2d, eps: float) -> None:
    if isinstance(norm, FoldedNorm):
        norm.eps = eps
        norm.refresh()
    else:
        norm.eps = max(eps, 1e-30)  # PyTorch's own kernel refuses 0


def _pairs(model: nn.Module, probe: Callable[[], Sequence[Tensor]]) -> Iterator[tuple[Any, Any]]:
    """The convolutions whose output goes to one frozen norm and nowhere else, with that norm."""
    convs: dict[Any, nn.Module] = {}  # by the autograd node of their output
    norms: list[tuple[Any, nn.Module]] = []  # with the autograd node of their input
    hooks = []
    for module in model.modules():
        if type(module) is nn.Conv2d:
            hooks.append(module.register_forward_hook(lambda conv, _, out: convs.update({out.grad_fn: conv})))
        elif type(module) in (nn.BatchNorm2d, BatchNormAct2d) and _is_frozen(module):
            hooks.append(module.register_forward_pre_hook(lambda norm, x: norms.append((x[0].grad_fn, norm))))
    outputs = probe()
    for hook in hooks:
        hook.remove()

    readers = Counter(source for node in graph_nodes(outputs) for source, _ in node.next_functions)
    readers.update(output.grad_fn for output in outputs)
    calls = Counter([*convs.values(), *(norm for _, norm in norms)])
    for node, norm in norms:
        if node in convs and readers[node] == calls[convs[node]] == calls[norm] == 1:
            yield convs[node], norm


def _is_frozen(norm: Any) -> bool:
    return norm.affine and norm.track_running_stats and not (norm.training or norm.weight.requires_grad)
