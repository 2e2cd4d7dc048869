"""Learning the preprocessor, and with it each image's network, from the experts' batches.

A network is trained on pairs of successive frames, to predict two things from their summaries:

- The next group, from the last one. So the summary shows whatever switches a task.
- The action between the frames (inverse dynamics). So it shows what the agent controls.

Neither gains from noise or from things that move by themselves, so the summary leaves those out.
The feature map must also reconstruct the frame, or it could lose what only the reward depends on.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from ...core.progress import report_progress
from ...core.seeds import on_any_gpu, repeatable_torch
from ..batches import UNJUDGED, NamedBatches, SimilarityBatch
from ..frames import MAX_FRAME_BYTES
from ..spaces import Layout
from . import image_network
from .image_network import SUMMARY_SIZE, ImageNetwork
from .options import LearnerOptions
from .preprocessor import Preprocessor
from .trainer import LogMetrics

MIN_ROUNDS, PATIENCE = 4, 2
"""Collecting stops after this many batches' worth of steps, and this many with no new group."""
FIRST_CHANNELS, MAP_CHANNELS = 24, 12
UPDATES, PAIRS_PER_UPDATE, LEARNING_RATE, WEIGHT_DECAY = 1_200, 96, 3e-3, 0.1
SATURATION_WEIGHT = 0.1
MAP_SCALE = 0.15
"""The typical size of the feature map's entries. It is small, so a policy tries summaries first."""
_SAMPLE_ROWS = 4_000


def collect_frames(
    request: Callable[[int], Mapping[str, SimilarityBatch]], steps: int, stored: NamedBatches
) -> list[tuple[str, SimilarityBatch]]:
    """Ask for batches until new groups stop turning up, as the networks are trained only once."""
    batches, most_groups, rounds_without_new = [*stored], dict[str, int](), 0
    while sum(batch.observations.nbytes for _, batch in batches) < 0.75 * MAX_FRAME_BYTES:
        fresh = request(steps)
        batches += fresh.items()
        rounds_without_new += 1
        for name, batch in fresh.items():
            if batch.group_count > most_groups.get(name, -1):
                most_groups[name], rounds_without_new = batch.group_count, 0
        total = sum(len(batch.groups) for _, batch in batches)
        report_progress("Frames collected", total, max(total, MIN_ROUNDS * steps))
        patience = PATIENCE * (1 if max(most_groups.values(), default=0) > 1 else 4)
        if not fresh or (rounds_without_new >= patience and total >= MIN_ROUNDS * steps):
            break
    return batches


def learn_preprocessor(
    batches: Sequence[SimilarityBatch],
    layouts: tuple[Layout, Layout],
    options: LearnerOptions,
    seed: int,
    log_metrics: LogMetrics,
) -> Preprocessor:
    """Train a network for each image, and divide the columns between memories and policy."""
    rng, networks = np.random.default_rng(seed), []
    pairs = _FramePairs(batches, layouts[1])
    sample = _gather(batches, np.sort(rng.permutation(len(pairs.transitions))[:_SAMPLE_ROWS]))
    with repeatable_torch(seed), on_any_gpu():
        for index in range(len(layouts[0].images)):
            networks.append(_train(batches, layouts[0], index, pairs, sample, rng, log_metrics))
    return Preprocessor.fit(layouts[0], networks, sample, options.keys)


class _FramePairs:
    """What there is to predict at each step of the batches, laid end to end."""

    def __init__(self, batches: Sequence[SimilarityBatch], action_layout: Layout) -> None:
        # Groups mean nothing across batches, so a transition is a batch and two of its groups.
        table = np.vstack(
            [
                np.column_stack([[i] * len(it.groups), it.previous(it.groups, -2), it.groups])
                for i, it in enumerate(batches)
            ]
        )
        kinds, self.transitions, counts = np.unique(
            table, axis=0, return_inverse=True, return_counts=True
        )
        self.origins = np.unique(kinds[:, :2], axis=0, return_inverse=True)[1]
        """(transitions,): the same number for those that leave the same group."""
        self.is_judged = (kinds[:, 1:] != UNJUDGED).all(axis=1)
        self.has_action = np.concatenate([batch.times > 0 for batch in batches])
        self.action_sizes = action_layout.sizes.tolist()
        self.actions = np.vstack([batch.actions for batch in batches])
        reals = self.actions[:, is_real := action_layout.sizes == 0]
        self.actions[:, is_real] = (reals - reals.mean(axis=0)) / (reals.std(axis=0) + 1e-12)
        self._balanced = np.cumsum(1 / counts[self.transitions])

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Return steps. In half of them, each transition is as likely as any other."""
        half = PAIRS_PER_UPDATE // 2
        balanced = self._balanced.searchsorted(rng.random(half) * self._balanced[-1])
        return np.append(balanced, rng.integers(len(self.transitions), size=half))


class _TorchImageNetwork(nn.Module):
    """`ImageNetwork` in torch, with the three heads that train it."""

    def __init__(self, frames: np.ndarray, pairs: _FramePairs) -> None:
        super().__init__()
        self.symbols, self.pairs = image_network.find_symbols(frames), pairs
        self.kernel = image_network.second_kernel(frames.shape)
        inputs = image_network.first_patches(frames[:: len(frames) // 1000 + 1], self.symbols)
        self.mean = torch.as_tensor(inputs.mean(axis=0, dtype=np.float32))
        self.scale = 1 / max(float(inputs.std(axis=0, dtype=np.float32).max()), 1e-3)
        self.first = nn.Linear(inputs.shape[-1], FIRST_CHANNELS)
        self.second = nn.Linear(FIRST_CHANNELS * int(np.prod(self.kernel)), MAP_CHANNELS)
        self.summary = nn.Linear(self.feature_map(self.centred(frames[:1])).numel(), SUMMARY_SIZE)
        self.patch_head = nn.Linear(MAP_CHANNELS, inputs.shape[-1] * int(np.prod(self.kernel)))
        self.transition_head = nn.Linear(SUMMARY_SIZE, len(pairs.origins))
        outputs = sum(size or 1 for size in pairs.action_sizes)
        self.action_head = nn.Sequential(
            nn.Linear(2 * SUMMARY_SIZE, 128), nn.ReLU(), nn.Linear(128, outputs)
        )

    def centred(self, frames: np.ndarray) -> Tensor:
        inputs = torch.as_tensor(image_network.first_patches(frames, self.symbols))
        return inputs.float().sub_(self.mean)

    def feature_map(self, inputs: Tensor) -> Tensor:
        """Map `centred` frames to (n, rows, columns, channels)."""
        # Scaling the weights costs far less than scaling the pixels.
        weight = self.first.weight * self.scale
        hidden = nn.functional.linear(inputs, weight, self.first.bias).relu_()
        return self.second(image_network.patches(hidden, *self.kernel)).relu_()

    def losses(self, frames: np.ndarray, steps: np.ndarray) -> dict[str, Tensor]:
        """`frames` has the one before each of the `steps`, and then each step's own."""
        pairs, tensor = self.pairs, torch.as_tensor
        maps = self.feature_map(inputs := self.centred(frames))
        preactivations = self.summary(maps.flatten(1))
        summaries = preactivations.tanh()
        # The noise makes the network keep a margin between the frames that it must tell apart.
        before, after = (summaries + 0.1 * torch.randn_like(summaries)).chunk(2)

        truth = pairs.transitions[steps]
        is_candidate = (pairs.origins == pairs.origins[truth, None]) & pairs.is_judged
        logits = self.transition_head(after).masked_fill(tensor(~is_candidate), -1e4)
        cross_entropies = cross_entropy(logits, tensor(truth), reduction="none")

        acted = pairs.has_action[steps]
        outputs = self.action_head(torch.cat([before, after - before], dim=1)[tensor(acted)])
        columns = outputs.split([size or 1 for size in pairs.action_sizes], dim=1)
        actions = tensor(pairs.actions[steps[acted]]).T
        errors = [
            cross_entropy(output, action.long()) if size else mse_loss(output[:, 0], action)
            for output, action, size in zip(columns, actions, pairs.action_sizes, strict=True)
        ]
        targets = image_network.patches(inputs[len(steps) :], *self.kernel) * self.scale
        patch_errors = (self.patch_head(maps[len(steps) :]) - targets).square().mean(dim=-1)
        saturation = (preactivations.abs() - 1).relu().square().mean()
        return {
            # The root mean square of the patches' errors, so that rare objects count too.
            "patch_loss": patch_errors.norm() / patch_errors.numel() ** 0.5,
            "group_loss": (cross_entropies * tensor(pairs.is_judged[truth])).mean(),
            "action_loss": torch.stack(errors).mean().nan_to_num(),
            # Once two frames saturate alike, no gradient could ever tell them apart.
            "saturation_loss": SATURATION_WEIGHT * saturation,
        }

    @torch.no_grad()
    def to_numpy(self, frames: np.ndarray) -> ImageNetwork:
        """Copy the weights, and scale the feature map to these sample `frames`."""
        parts = map(self.centred, np.array_split(frames, len(frames) // 256 + 1))
        maps = torch.cat([*map(self.feature_map, parts)]).flatten(1)
        tensors = {name: value for name, value in self.state_dict().items() if "head" not in name}
        tensors |= {"first.weight": self.first.weight * self.scale, "mean": self.mean}
        spread = maps.var(dim=0, correction=0).mean().sqrt().clamp(min=1e-6)
        tensors |= {"map.mean": maps.mean(dim=0), "map.scale": MAP_SCALE / spread[None]}
        weights = {name: value.numpy(force=True).copy() for name, value in tensors.items()}
        return ImageNetwork(weights | {"symbols": self.symbols})


def _train(
    batches: Sequence[SimilarityBatch],
    layout: Layout,
    image: int,
    pairs: _FramePairs,
    sample: np.ndarray,
    rng: np.random.Generator,
    log_metrics: LogMetrics,
) -> ImageNetwork:
    frames = layout.frames(sample)[image]
    if image_network.find_symbols(frames).size:  # A rare symbol may be missing from the sample.
        frames = np.concatenate([layout.frames(batch.observations)[image] for batch in batches])
    network = _TorchImageNetwork(frames, pairs)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, UPDATES, pct_start=0.1)
    for update in range(1, UPDATES + 1):
        steps = pairs.draw(rng)
        rows = _gather(batches, np.append(steps - pairs.has_action[steps], steps))
        losses = network.losses(layout.frames(rows)[image], steps)
        optimiser.zero_grad()
        torch.stack([*losses.values()]).sum().backward()
        optimiser.step()
        schedule.step()
        if update % 50 == 0:
            values = {name: loss.item() for name, loss in losses.items()}
            log_metrics({"image": image, "update": update, **values})
            report_progress("Image network", update, UPDATES)
    return network.to_numpy(layout.frames(sample)[image])


def _gather(batches: Sequence[SimilarityBatch], steps: np.ndarray) -> np.ndarray:
    """Return the observations at these steps of the batches, without joining those."""
    starts = np.cumsum([0, *(len(batch.groups) for batch in batches)])
    owners = starts.searchsorted(steps, side="right") - 1
    pairs = zip(owners.tolist(), (steps - starts[owners]).tolist(), strict=True)
    return np.array([batches[owner].observations[step] for owner, step in pairs])
