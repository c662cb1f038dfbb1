"""The features of the Gaussian readout: the extractor's output, and spatial means of its intermediate activations.

The output is specific to the latest task. Earlier layers are more general and drift less, as Head2Toe
(Evci et al. 2022) finds for transfer learning.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

MAX_MEAN_COUNT = 2048
"""The size of the covariance is quadratic in this count, so the means of a wider network are subsampled."""
ROOT_EPS = 1e-4


class LayerMeanRecorder(TorchFunctionMode):
    """A context that records the spatial mean of the input of each 2D convolution. Unlike hooks, it is thread-local."""

    def __init__(self) -> None:
        super().__init__()
        self.means: list[Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and args:
            self.means.append(args[0].mean(dim=(2, 3)).float())
        return func(*args, **kwargs or {})

    def append_means(self, features: Tensor) -> Tensor:
        """Append up to `MAX_MEAN_COUNT` recorded means to `features`, shape [batch_size, feature_dim], as columns."""
        means = torch.cat([features[:, :0], *self.means], dim=1)
        stride = max(1, math.ceil(means.shape[1] / MAX_MEAN_COUNT))
        return torch.cat([features, means[:, ::stride]], dim=1)


def compute_signed_root(values: Tensor) -> Tensor:
    """Compute sign(x) * sqrt(|x|), smoothed at 0. It makes averaged ReLU activations approximately Gaussian."""
    return values * (values.abs() + ROOT_EPS).rsqrt()
