"""A trainable extractor with one main head and K side heads per task."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from avalanche.benchmarks import DatasetExperience
from avalanche.models import BaseModel, TrainEvalModel
from avalanche.models.resnet32 import BasicBlock, resnet32
from torch import Tensor, fx, nn

from avalanche_esn_muc.data.preprocessing import SMALL_IMAGES, Preprocessing
from avalanche_esn_muc.data.samples import load_probe_batch
from avalanche_esn_muc.models.gaussians import GaussianReadout
from avalanche_esn_muc.models.heads import StageHead, scatter_logits, stack_logits
from avalanche_esn_muc.models.layer_means import LayerMeanRecorder
from avalanche_esn_muc.models.staged_model import StagedModel, eval_mode
from avalanche_esn_muc.muc.classifiers import (
    TRUNCATED_PREFIX,
    find_output_layer,
    find_removed_layer,
    remove_output_layer,
)
from avalanche_esn_muc.utils.device import Precision, autocast
from avalanche_esn_muc.utils.validation import check_at_least

RESNET32_FEATURES = 64


def create_resnet32_extractor() -> nn.Module:
    """Create the paper's ResNet-32 without its classifier, for images of any size."""
    network: nn.Module = resnet32()
    network.avgpool, network.fc = nn.AdaptiveAvgPool2d(1), nn.Identity()
    for block in network.modules():
        if isinstance(block, BasicBlock):
            # Each block starts as the identity (Goyal et al. 2017), which speeds up the first epochs.
            nn.init.zeros_(block.bn2.weight)
    return network


def _supports_channels_last(network: nn.Module) -> bool:
    """Return whether all modules are library code. Custom code may call `view`, which fails in that layout."""
    return all(type(layer).__module__.split(".")[0] in ("torch", "torchvision", "timm") for layer in network.modules())


class TaskHeads(StageHead):
    """The linear main classifier and side classifiers of one task.

    Args:
        class_ids: The classes of the task.
        feature_dim: The input size.
        num_side_classifiers: K.
    """

    def __init__(self, class_ids: Sequence[int], feature_dim: int, num_side_classifiers: int) -> None:
        super().__init__(class_ids)
        self.main = nn.Linear(feature_dim, len(class_ids))
        # Frozen except in the second phase, which has a separate optimizer.
        shape, bound = (num_side_classifiers, len(class_ids)), feature_dim**-0.5
        self.side_weight = nn.Parameter(torch.empty(*shape, feature_dim).uniform_(-bound, bound), requires_grad=False)
        self.side_bias = nn.Parameter(torch.empty(shape).uniform_(-bound, bound), requires_grad=False)

    def set_side_heads_trainable(self, trainable: bool) -> None:
        """Set `requires_grad` of the side classifiers."""
        self.side_weight.requires_grad_(trainable)
        self.side_bias.requires_grad_(trainable)

    def compute_side_logits(self, features: Tensor) -> Tensor:
        """Map `features`, shape [batch_size, feature_dim], to side logits, shape [batch_size, K, num_classes]."""
        return torch.einsum("bf,kcf->bkc", features, self.side_weight) + self.side_bias

    def forward(self, features: Tensor) -> Tensor:
        """Compute the main logits followed by the side logits, shape [batch_size, 1 + K, num_classes]."""
        return torch.cat([self.main(features)[:, None], self.compute_side_logits(features)], dim=1)


class MUCModel(StagedModel[TaskHeads], BaseModel):
    """The model of the MUC strategies. Without a readout, it predicts the argmax over the logits of all main heads.

    Args:
        extractor: A module that maps images to shape [batch_size, feature_dim], or a classifier, whose layers up to the
            output layer become the extractor when the first batch arrives. Default: ResNet-32.
        feature_dim: The feature size. Default: measured on the first batch.
        side_classifiers: The number K of side classifiers per task. 0 gives the LwF and MAS baselines.
        preprocessing: Defines `train_transform` and `eval_transform`. Default: 32x32 images.
        precision: The precision of the extractor. "auto" is bfloat16 if that is faster on the device, otherwise
            float32.

    Attributes:
        rehearsal_mode: Whether all main heads are trainable. `RehearsalPlugin` sets it for each batch.
        removed_layers: The output layer of the user's classifier, if there is one. It is not a submodule.

    Examples:
        >>> MUCModel()  # ResNet-32
        >>> MUCModel(timm.create_model("resnet18"), preprocessing=Preprocessing(size=(64, 64)))
    """

    READOUT = GaussianReadout

    def __init__(
        self,
        extractor: nn.Module | None = None,
        feature_dim: int | None = None,
        *,
        side_classifiers: int = 3,
        preprocessing: Preprocessing = SMALL_IMAGES,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(preprocessing, precision)
        if not isinstance(extractor, nn.Module | None) or isinstance(extractor, StagedModel):
            raise TypeError(f"extractor must be a classifier or a feature extractor, got {type(extractor).__name__}")
        if isinstance(extractor, TrainEvalModel):
            extractor = extractor.feature_extractor
        check_at_least(0, side_classifiers=side_classifiers)
        self.feature_dim = feature_dim or (RESNET32_FEATURES if extractor is None else 0)
        self.side_classifiers = side_classifiers
        self.has_default_extractor = extractor is None
        self.extractor = create_resnet32_extractor() if extractor is None else extractor
        self.rehearsal_mode = False
        self.removed_layers: tuple[nn.Module, ...] = ()
        self._is_extractor_resolved = extractor is None
        if extractor is None or _supports_channels_last(extractor):
            # A convolution uses the layout of its weight, so the images need no conversion.
            for layer in self.extractor.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)

    @property
    def settings(self) -> dict[str, Any]:
        return {"feature_dim": self.feature_dim, "side_classifiers": self.side_classifiers}

    @property
    def trainable_heads(self) -> list[TaskHeads]:
        return self.stages if self.rehearsal_mode else self.stages[-1:]

    @property
    def classifier_size(self) -> int:
        return max((layer.out_features for layer in self.removed_layers if isinstance(layer, nn.Linear)), default=0)

    @torch.no_grad()
    def resolve_extractor(self, images: Tensor) -> None:
        """Remove the output layer of a classifier and measure `feature_dim`, using the batch `images`, once."""
        if self._is_extractor_resolved or self.stages:
            return
        images = images[:2].to(next(self.extractor.parameters(), images).device)
        layer_name = find_output_layer(self.extractor, images, self.feature_dim)
        self._remove_output_layer(layer_name)
        if layer_name is not None or not self.feature_dim:
            with eval_mode(self.extractor):
                self.feature_dim = self.extractor(images).shape[1]

    def _remove_output_layer(self, layer_name: str | None) -> None:
        self._is_extractor_resolved = True
        if layer_name is not None:
            self.removed_layers = (self.extractor.get_submodule(layer_name),)
            self.extractor = remove_output_layer(self.extractor, layer_name)
            self.train(self.training)

    def match_state(self, state: dict[str, Tensor], prefix: str) -> None:
        if self._is_extractor_resolved:
            return
        extractor_prefix = f"{prefix}extractor."
        names = [name.removeprefix(extractor_prefix) for name in state if name.startswith(extractor_prefix)]
        weight = state.get(f"{prefix}heads.0.main.weight")
        if weight is not None or any(name.startswith(TRUNCATED_PREFIX) for name in names):
            self._remove_output_layer(find_removed_layer(self.extractor, names))
            self.feature_dim = self.feature_dim if weight is None else weight.shape[1]

    def adaptation(self, experience: DatasetExperience) -> None:
        if self.training and not self._is_extractor_resolved:
            self.resolve_extractor(load_probe_batch(experience.dataset)[0])
        super().adaptation(experience)

    def forward(self, images: Tensor) -> Tensor:
        if isinstance(images, fx.Proxy):
            # RARPlugin traces the model to find its penultimate node, which must be the features.
            return self.extractor(images).float()
        return super().forward(images)

    def get_features(self, x: Tensor) -> Tensor:
        """Return `encode(x)`. This is the interface that `LFLPlugin` uses."""
        return self.encode(x)

    def set_rehearsal_mode(self, enabled: bool) -> None:
        """Make all main heads trainable if `enabled`, otherwise only the last one."""
        self.rehearsal_mode = enabled
        for head in self.stages[:-1]:
            head.main.requires_grad_(enabled)

    def side_scores(self, images: Tensor) -> Tensor:
        """Compute the scores with the k-th side classifier of each task instead of its main classifier (§4.2).

        Args:
            images: Shape [batch_size, channels, height, width].

        Returns:
            Shape [batch_size, K, num_classes], indexed by class id in the last dimension.
        """
        features = self.encode(images)
        logits = stack_logits([head.compute_side_logits(features).flatten(0, 1) for head in self.stages])
        return scatter_logits(logits, self.stages, self.num_classes).view(len(images), -1, self.num_classes)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Frozen parts of the extractor remain in eval mode, so that their statistics do not change."""
        super().train(mode)
        for module in self.extractor.modules():
            parameters = list(module.parameters())
            if parameters and not any(parameter.requires_grad for parameter in parameters):
                module.eval()
        return self

    def encode(self, images: Tensor) -> Tensor:
        """Map `images`, shape [batch_size, channels, height, width], to shape [batch_size, feature_dim]."""
        self.resolve_extractor(images)
        with autocast(self.precision, images.device):
            features: Tensor = self.extractor(images)
        if features.shape[1:] != (self.feature_dim,):
            raise ValueError(
                f"the extractor returned shape {tuple(features.shape)}, "
                f"expected [batch_size, feature_dim={self.feature_dim}]. Omit feature_dim to have it measured; "
                "the extractor must return one vector per image."
            )
        if "features" in vars(self):
            # FeatureDistillationPlugin creates this attribute, and expects each forward pass to set it.
            self.features = features.float()
        return features.float()

    def encode_layers(self, images: Tensor) -> Tensor:
        """Compute `encode(images)`, with the spatial means of the extractor's intermediate layers as extra columns."""
        self.resolve_extractor(images)
        recorder = LayerMeanRecorder()
        with recorder:
            features = self.encode(images)
        return recorder.append_means(features)

    def forward_features(self, images: Tensor) -> Tensor:
        return self.encode_layers(images) if self.has_readout else self.encode(images)

    def create_head(self, class_ids: Sequence[int]) -> TaskHeads:
        return TaskHeads(class_ids, self.feature_dim, self.side_classifiers)

    def compute_head_logits(self, features: Tensor, heads: Sequence[TaskHeads]) -> Tensor:
        return stack_logits([head.main(features[:, : self.feature_dim]) for head in heads])

    def select_stage(self, logits: Tensor) -> Tensor:
        return logits.amax(dim=2).argmax(dim=1)

    def get_mutable_state(self) -> dict[str, Tensor]:
        return {
            name: value.detach()
            for name, value in self.state_dict(keep_vars=True).items()
            if name.startswith("extractor.") or ".main." in name or value.requires_grad
        }
