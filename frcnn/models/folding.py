"""Folding each frozen BatchNorm into the convolution before it.

A frozen norm multiplies and shifts each channel by constants. Applying the constants to the kernel and the
bias instead saves a pass over the activations, forward and backward, and one copy of them in memory. The
parameters, their gradients and the state dict do not change. A norm runs as usual if it is later unfrozen,
or replaced by another kind such as SyncBatchNorm.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from frcnn.models.fast_conv import FastConv
from frcnn.models.graph import graph_nodes


class FoldedConv(FastConv):
    """A convolution that also does the work of the frozen norm after it."""

    place: tuple[nn.Module, str]  # the module that holds the norm, and the norm's attribute name in it

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, *self.folded())

    def folded(self) -> tuple[Tensor, Tensor | None]:
        """Return the kernel and the bias, with the norm folded into them if the norm is frozen."""
        norm = getattr(*self.place)
        if not (isinstance(norm, FoldedNorm) and _is_frozen(norm)):
            return self.weight, self.bias
        bias = norm.shift if self.bias is None else self.bias * norm.scale + norm.shift
        return self.weight * norm.scale[:, None, None, None], bias


class FoldedNorm(nn.BatchNorm2d):
    """A norm after a `FoldedConv`. While frozen, it runs only timm's dropout and activation, if any."""

    scale: Tensor
    shift: Tensor

    def forward(self, x: Tensor) -> Tensor:
        if not _is_frozen(self):
            return super().forward(x)
        for child in self.children():
            x = child(x)
        return x

    @torch.no_grad()
    def refresh(self) -> None:
        """Recompute `scale` and `shift` from the norm's parameters and statistics."""
        assert self.running_mean is not None and self.running_var is not None
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        for name, value in (("scale", scale), ("shift", self.bias - self.running_mean * scale)):
            if hasattr(self, name) and getattr(self, name).device == value.device:
                getattr(self, name).copy_(value)  # in place, as a CUDA graph keeps the tensor's address
            else:
                self.register_buffer(name, value, persistent=False)

    def train(self, mode: bool = True) -> Self:
        """Set the mode and refresh the constants, because the norm may have been trained in the meantime."""
        self.refresh()
        return super().train(mode)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.refresh()


class FoldedNormAct(FoldedNorm, BatchNormAct2d):
    """A `FoldedNorm` that timm's functions still recognise as their norm with an activation."""


def fold_frozen_norms(model: nn.Module, probe: Callable[[], Sequence[Tensor]]) -> None:
    """Fold each frozen BatchNorm of `model` into its convolution, in place.

    `probe` must run the model once, on an input that requires a gradient, and return its outputs.
    """
    places = {child: (parent, name) for parent in model.modules() for name, child in parent.named_children()}
    for conv, norm in list(_pairs(model, probe)):
        norm.__class__ = FoldedNormAct if isinstance(norm, BatchNormAct2d) else FoldedNorm
        conv.__class__, conv.place = FoldedConv, places[norm]
        norm.refresh()


def set_eps(norm: nn.BatchNorm2d, eps: float) -> None:
    """Set the ε that `norm` adds to the variance."""
    norm.eps = max(eps, 1e-30)  # PyTorch's own kernel refuses 0
    if isinstance(norm, FoldedNorm):
        norm.refresh()


def _pairs(model: nn.Module, probe: Callable[[], Sequence[Tensor]]) -> Iterator[tuple[Any, Any]]:
    """Yield each convolution whose output goes only to one frozen norm, together with that norm."""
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
