"""The Muon optimiser (Jordan et al., 2024) for the hidden layers, with AdamW for every other parameter.

The gradient of a weight matrix is dominated by a few directions, so a new layer learns the others slowly.
Muon gives all directions about the same step size, by replacing the momentum with the nearest orthogonal
matrix.
"""

from typing import Any

import torch
from torch import Tensor

from frcnn.ops.onednn import linear

MOMENTUM = 0.95
# One Newton-Schulz iteration maps each singular value s to a·s + b·s³ + c·s⁵. These are Jordan's a, b and c.
# After five iterations, every singular value that was not tiny lies between about 0.7 and 1.2.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
# A rounding error in the Gram matrix grows twelvefold in each iteration. Five iterations are safe in fp32.
# Where products may be less precise, the Gram matrix is computed afresh after this many iterations.
ITERATIONS_BEFORE_RESTART = 2
# A matrix is orthogonalised in blocks of this many rows, because the work is quadratic in the rows.
BLOCK_ROWS = 256
UPDATE_RMS = 0.3  # an update's root mean square, divided by the learning rate; AdamW's is about 0.2


class Muon(torch.optim.AdamW):
    """AdamW, except that parameter groups with `"orthogonalise": True` take Muon's update.

    Like the fused AdamW, it reads `found_inf` on the device to skip a step, so the host never waits.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        hidden = {}
        for group in self.param_groups:
            for weight in group["params"] if group.get("orthogonalise") else ():
                if weight.grad is not None:
                    self._update(weight, weight.grad, group["lr"], group["weight_decay"])
                    hidden[weight], weight.grad = weight.grad, None
        super().step()  # AdamW leaves a parameter without a gradient alone.
        # With CUDA graphs, the trainer needs each gradient to stay the same tensor from step to step.
        for weight, gradient in hidden.items():
            weight.grad = gradient
        return loss

    def _update(self, weight: Tensor, gradient: Tensor, lr: float, weight_decay: float) -> None:
        state = self.state[weight]
        if not state:  # AdamW expects a step count in every state that it loads
            state.update(momentum=torch.zeros_like(weight), step=weight.new_zeros(()))
        momentum = state["momentum"]
        taken = 1 - getattr(self, "found_inf", weight.new_zeros(()))  # 0 for a skipped step, and otherwise 1
        # In a skipped step, the momentum is averaged with itself, so it does not change.
        gradient = torch.where(taken > 0, gradient, momentum)
        momentum.lerp_(gradient, 1 - MOMENTUM)
        nesterov = gradient.lerp_(momentum, MOMENTUM)
        for rows, directions in zip(weight.split(BLOCK_ROWS), nesterov.split(BLOCK_ROWS), strict=True):
            matrix = directions.flatten(1)
            update = orthogonalise(matrix, UPDATE_RMS * max(matrix.shape) ** 0.5).view(rows.shape)
            rows.addcmul_(update.add_(rows, alpha=weight_decay), taken, value=-lr)


def orthogonalise(matrix: Tensor, scale: float = 1) -> Tensor:
    """Return a matrix with the same singular vectors, and with singular values near `scale`."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T.contiguous(), scale).T.contiguous()
    gram = linear(matrix, matrix)
    squared_norm = gram.diagonal().sum().clamp(min=1e-24)
    gram, factor = gram / squared_norm, squared_norm.rsqrt()
    if _products_are_fp32(matrix):
        return _newton_schulz(matrix, gram, scale * factor, ITERATIONS)
    matrix = _newton_schulz(matrix, gram, factor, ITERATIONS_BEFORE_RESTART)
    return _newton_schulz(matrix, linear(matrix, matrix), scale, ITERATIONS - ITERATIONS_BEFORE_RESTART)


def _products_are_fp32(matrix: Tensor) -> bool:
    """Return whether matrix products on the device of `matrix` are known to run in full fp32.

    Any device other than a CPU counts as unknown, because a GPU may round the inputs to TF32 or bf16.
    """
    products: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return matrix.device.type == "cpu" and products.fp32_precision in ("none", "ieee")


def _newton_schulz(matrix: Tensor, gram: Tensor, factor: Tensor | float, iterations: int) -> Tensor:
    """Return `matrix` after Newton-Schulz iterations, which move its singular values toward a common value.

    Each iteration multiplies a matrix X by a polynomial of its Gram matrix X·Xᵀ. The iterations here work on
    that small square matrix alone, and X is multiplied only once. For the wide first layer of a RoI head,
    this takes a third of the multiplications.

    Args:
        matrix: A matrix with no more rows than columns. X stands for this matrix, scaled so that no singular
            value is much above 1.
        gram: X·Xᵀ.
        factor: The number by which the result is multiplied.
        iterations: The number of iterations, at least 1.
    """
    a, b, c = COEFFICIENTS
    product = None
    # `linear(x, y)` is x·yᵀ. Every square matrix here is symmetric, so for those it is the plain product.
    for iteration in range(iterations):  # `product` gathers the polynomials, and `gram` stays X·Xᵀ
        polynomial = linear(gram, gram).mul_(c).add_(gram, alpha=b)
        polynomial.diagonal().add_(a)
        product = factor * polynomial if product is None else linear(product, polynomial)
        if iteration < iterations - 1:
            gram = linear(linear(polynomial, gram), polynomial)
    assert product is not None
    return linear(product.T.contiguous(), matrix.T.contiguous())
