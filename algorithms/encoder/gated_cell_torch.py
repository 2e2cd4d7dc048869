"""The gated cell of section 4.1 in torch, for training.

`gated_cell.py` runs its weights in NumPy. The parameters' names are also a file format.
"""

import numpy as np
import torch
from torch import Tensor, nn

_SATURATED, _GATE_SATURATED = 3.0, 4.0
"""Past these inputs, tanh and the sigmoid pass almost no gradient."""


class GatedCell(nn.Module):
    """The features and the last state give a proposed state, and a gate to move towards it.

    With `marks_start`, the cell has an extra bias that applies at the zero state alone.
    """

    def __init__(self, inputs: int, width: int, dimension: int, *, marks_start: bool) -> None:
        super().__init__()
        self.features = nn.Linear(inputs, width)
        # The hidden layers of the paper's two parallel networks, as one product.
        self.hidden = nn.Linear(width + dimension, 2 * width)
        self.proposal = nn.Linear(width, dimension)
        self.gate = nn.Linear(width, 1)
        # A gate that starts mostly shut remembers by default.
        nn.init.constant_(self.gate.bias, -1.0)
        # Added to the hidden layer at the zero state. The first task may settle close to zero, and
        # an observation at the reset would then look like the same one later.
        self.start = nn.Parameter(torch.randn(2 * width) / 2) if marks_start else None

    def forward(self, features: Tensor, state: Tensor) -> Tensor:
        """Map features, (batch, inputs), and states, (batch, dimension), to the next states."""
        return self.forward_with_saturation(features, state)[0]

    def forward_with_saturation(
        self, features: Tensor, state: Tensor, *, with_gate: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the next states, and by how much each row saturates the tanh: (batch,).

        `with_gate` adds by how much it saturates the gate.
        """
        hidden = self.hidden(torch.cat([self.features(features).relu(), state], dim=-1))
        if self.start is not None:
            hidden = hidden + self.start * ~state.any(dim=-1, keepdim=True)
        proposing, gating = hidden.relu().chunk(2, dim=-1)
        proposal, gate = self.proposal(proposing), self.gate(gating)
        saturation = (proposal.abs() - _SATURATED).relu().sum(dim=-1)
        if with_gate:
            saturation = saturation + (gate.abs() - _GATE_SATURATED).relu().sum(dim=-1)
        return torch.lerp(state, proposal.tanh(), gate.sigmoid()), saturation

    def unroll(self, features: Tensor, state: Tensor) -> Tensor:
        """Map features, (time, batch, inputs), and a first state to (time, batch, dimension)."""
        # `forward` with all that does not depend on the state moved out of the loop, for speed.
        sizes = [self.features.out_features, state.shape[1]]
        feature_weights, state_weights = self.hidden.weight.T.split(sizes)
        from_features = self.features(features).relu() @ feature_weights + self.hidden.bias
        heads = torch.block_diag(self.proposal.weight, self.gate.weight).T
        biases = torch.cat([self.proposal.bias, self.gate.bias])
        states: list[Tensor] = []
        for hidden in from_features:
            if self.start is not None and not states:
                hidden = hidden + self.start * ~state.any(dim=-1, keepdim=True)
            outputs = biases.addmm(hidden.addmm(state, state_weights).relu_(), heads)
            proposal, gate = outputs.split([state.shape[1], 1], dim=1)
            states.append(state := torch.lerp(state, proposal.tanh(), gate.sigmoid()))
        return torch.stack(states)

    def weights(self) -> dict[str, np.ndarray]:
        """Return a NumPy copy of each parameter, for `GatedCellMemory`."""
        return {name: value.numpy(force=True).copy() for name, value in self.state_dict().items()}
