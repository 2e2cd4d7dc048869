"""Adam for small networks, through torch's functional form of it.

`torch.optim.Adam` imports torch's compiler, which takes two seconds, and its bookkeeping takes
longer than a small network's update.
"""

import math
from collections.abc import Iterable

import torch
from torch.optim.adam import adam


class Adam:
    """Updates the parameters that need gradients. Gradients are clipped to `max_norm` together."""

    def __init__(self, parameters: Iterable[torch.Tensor], max_norm: float = math.inf) -> None:
        self._parameters = [each for each in parameters if each.requires_grad]
        self._max_norm = max_norm
        self._means, self._squares = ([*map(torch.zeros_like, self._parameters)] for _ in range(2))
        self._counts = [each.new_zeros(()) for each in self._parameters]

    def step(self, loss: torch.Tensor, rate: float) -> None:
        """Take one step down the loss, unless its gradient is not finite."""
        found = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        gradients = [each.contiguous() for each in found]
        norm = torch.cat([each.view(-1) for each in gradients]).norm()
        if norm.isfinite():
            adam(
                *(self._parameters, gradients, self._means, self._squares, [], self._counts),
                fused=True,
                grad_scale=(norm / self._max_norm).clamp(min=1),
                lr=rate,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                weight_decay=0,
                amsgrad=False,
                maximize=False,
            )
