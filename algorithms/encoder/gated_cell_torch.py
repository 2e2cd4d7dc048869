"""The gated cell of section 4.1, in torch, for training. `Block` is its NumPy twin."""

import numpy as np
import torch
from torch import Tensor, nn

_SATURATED = 3.0


class GatedCell(nn.Module):
    """Features of the observation, beside the last state, feed a proposal and a gate."""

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
        """(batch, inputs), (batch, dimension) -> (batch, dimension)."""
        proposal, gate = self._drives(features, state)
        return torch.lerp(state, proposal.tanh(), gate.sigmoid())

    def strained(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """As `forward`, and how far each row drives tanh to where it passes no gradient."""
        proposal, gate = self._drives(features, state)
        strain = (proposal.abs() - _SATURATED).relu().sum(dim=-1)
        return torch.lerp(state, proposal.tanh(), gate.sigmoid()), strain

    def unroll(self, features: Tensor, state: Tensor) -> Tensor:
        """(time, batch, inputs), (batch, dimension) -> (time, batch, dimension)."""
        # `forward` with all that does not depend on the state moved out of the loop, for speed.
        of_seen, of_state = self.hidden.weight.T.split([self.features.out_features, state.shape[1]])
        driven = self.features(features).relu() @ of_seen + self.hidden.bias
        heads = torch.block_diag(self.proposal.weight, self.gate.weight).T
        biases = torch.cat([self.proposal.bias, self.gate.bias])
        states: list[Tensor] = []
        for hidden in driven:
            if self.start is not None and not states:
                hidden = hidden + self.start * ~state.any(dim=-1, keepdim=True)
            drives = biases.addmm(hidden.addmm(state, of_state).relu_(), heads)
            proposal, gate = drives.split([state.shape[1], 1], dim=1)
            states.append(state := torch.lerp(state, proposal.tanh(), gate.sigmoid()))
        return torch.stack(states)

    def weights(self) -> dict[str, np.ndarray]:
        return {name: value.numpy(force=True).copy() for name, value in self.state_dict().items()}

    def _drives(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(torch.cat([self.features(features).relu(), state], dim=-1))
        if self.start is not None:
            hidden = hidden + self.start * ~state.any(dim=-1, keepdim=True)
        proposing, gating = hidden.relu().chunk(2, dim=-1)
        return self.proposal(proposing), self.gate(gating)
