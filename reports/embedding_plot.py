"""The paper's figure 1: held-out embeddings, coloured by an expert's groups."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from ..algorithms.encoder.encoder import Encoder
from ..algorithms.experts.batch import SimilarityBatch
from .page import new_figure

POINTS = 3_000


def embedding_plot(encoder: Encoder, batch: SimilarityBatch) -> Figure:
    rng = np.random.default_rng(0)
    members = [np.flatnonzero(batch.groups == group) for group in range(batch.group_count)]
    drawn = [rng.choice(rows, max(POINTS // len(members), 3)) for rows in members]
    chosen = rng.permutation(np.concatenate(drawn))
    rows, groups = encoder.inputs.batch_rows(batch), batch.groups[chosen]
    previous = batch.before(encoder.embed_rows(rows, batch.lengths), 0)
    points = encoder.unsnapped(rows[chosen], previous[chosen]).astype(np.float64)
    # Both projections divide by a spread, which a perfect or a collapsed encoder lacks.
    spread = points + rng.normal(0, 1e-4, points.shape)
    views = {
        "First two dimensions": points,
        "PCA": PCA(svd_solver="full").fit_transform(spread),
        "LDA": LinearDiscriminantAnalysis().fit_transform(spread, groups),
    }
    palette = colormaps["tab10" if batch.group_count <= 10 else "tab20"]
    figure = new_figure()
    for axes, (title, view) in zip(figure.subplots(1, 3), views.items(), strict=True):
        x, y = np.pad(view, ((0, 0), (0, 1))).T[:2]
        axes.scatter(x, y, s=9, color=palette(groups % palette.N), alpha=0.6, linewidths=0)
        axes.set_title(title)
    return figure
