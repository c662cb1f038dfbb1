"""The base class of all models: a shared encoder, and one head per stage."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, cast

import torch
from avalanche.benchmarks import DatasetExperience
from avalanche.models import DynamicModule
from torch import Tensor, nn

from avalanche_esn_muc.data.batches import get_class_ids
from avalanche_esn_muc.data.preprocessing import ImageTransform, Preprocessing
from avalanche_esn_muc.models.heads import (
    Prediction,
    StageHead,
    enforce_selected_stage,
    mask_stages,
    pad_logits,
    scatter_logits,
)
from avalanche_esn_muc.models.readout import Readout
from avalanche_esn_muc.utils.device import Precision, choose_precision

STAGE_STATE_PREFIXES = ("heads.", "readout.")


class StagedModel[Head: StageHead](DynamicModule, ABC):
    """A model that adds a head for each training experience.

    The keys of `state_dict()` are part of the file format. To rename an attribute, keep its key with `stored_as`.

    Args:
        preprocessing: Defines `train_transform` and `eval_transform`.
        precision: The precision of the large matrix products.

    Attributes:
        class_names: Optional names by class id, which are saved with the model.
        num_classes: The highest learned class id plus one.
        readout: The classifier of `ESNPlus` or `MUCPlus` over all stages, or None.
    """

    READOUT: ClassVar[type[Readout]]

    def __init__(self, preprocessing: Preprocessing, precision: Precision) -> None:
        super().__init__()
        choose_precision(precision, torch.device("cpu"))
        self.preprocessing = preprocessing
        self.precision = precision
        self.class_names: list[str] = []
        self.num_classes = 0
        self.heads = nn.ModuleList()
        self.readout: Readout | None = None
        self._min_output_size = 0
        self.register_load_state_dict_pre_hook(_match_stages)

    @abstractmethod
    def encode(self, images: Tensor) -> Tensor:
        """Run the part of the forward pass that all heads share, on shape [batch_size, channels, height, width]."""

    @abstractmethod
    def create_head(self, class_ids: Sequence[int]) -> Head:
        """Create an untrained head for `class_ids`."""

    @abstractmethod
    def compute_head_logits(self, features: Tensor, heads: Sequence[Head]) -> Tensor:
        """Compute the logits of `heads`, padded with `MASKED_LOGIT`, shape [batch_size, len(heads), max_classes]."""

    @abstractmethod
    def select_stage(self, logits: Tensor) -> Tensor:
        """Map `logits`, shape [batch_size, num_stages, max_classes], to stage indices, shape [batch_size]."""

    @abstractmethod
    def get_mutable_state(self) -> dict[str, Tensor]:
        """Return the entries of `state_dict()` that the epochs of the current stage can modify."""

    @property
    def settings(self) -> dict[str, Any]:
        """The stored constructor arguments by stored key, except for the network, precision and preprocessing."""
        return {}

    @property
    def classifier_size(self) -> int:
        """The number of outputs of the user's classifier, which a criterion may rely on, or 0 if there is none."""
        return 0

    def match_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Adapt the encoder's structure to `state`, which is about to be loaded and whose keys start with `prefix`."""

    @property
    def train_transform(self) -> ImageTransform:
        """The transform of training images, with augmentation."""
        return self.preprocessing.train_transform

    @property
    def eval_transform(self) -> ImageTransform:
        """The deterministic transform of evaluation images."""
        return self.preprocessing.eval_transform

    @property
    def stages(self) -> list[Head]:
        """The heads, in the order of training."""
        return cast(list[Head], list(self.heads))

    @property
    def trainable_heads(self) -> list[Head]:
        """The heads whose logits are passed to the criterion."""
        return self.stages[-1:]

    @property
    def has_readout(self) -> bool:
        """Whether predictions use `readout`, which requires that it covers every stage."""
        return self.readout is not None and self.readout.count_excess_rows(self.stages) == 0

    def check_readout_is_complete(self) -> None:
        """Raise `ValueError` if the model has stages that `readout` does not cover."""
        if self.stages and not self.has_readout:
            raise ValueError(
                "the model has stages that were trained without class statistics, which require their images. "
                "If a stage was interrupted, train on its experience again; otherwise start with a new model."
            )

    def adaptation(self, experience: DatasetExperience) -> None:
        if self.training:
            self.add_head(get_class_ids(experience.dataset))
        elif len(experience.dataset):
            # A plain template evaluates its criterion on `forward`, which needs a column for each unlearned label.
            self._min_output_size = max(self._min_output_size, get_class_ids(experience.dataset)[-1] + 1)

    def add_head(self, class_ids: Sequence[int]) -> None:
        """Freeze the existing heads, and add a head for `class_ids`."""
        heads = self.heads.requires_grad_(False)
        heads.zero_grad()
        # Online EWC requires new parameters to come last in `named_parameters()`.
        del self.heads
        self.heads = heads
        self.heads.append(self.create_head(class_ids).to(_get_device(self)))
        self.heads.train(self.training)
        self.num_classes = max(self.num_classes, max(class_ids) + 1)

    def truncate_heads(self, head_count: int) -> None:
        """Remove all but the first `head_count` heads, and `readout` if it covers a removed head."""
        del self.heads[head_count:]
        self.num_classes = max((head.class_ids[-1] + 1 for head in self.stages), default=0)
        if self.readout is not None and self.readout.count_excess_rows(self.stages) > 0:
            self.readout = None

    def forward(self, images: Tensor) -> Tensor:
        """Classify `images`, shape [batch_size, channels, height, width].

        Returns:
            Shape [batch_size, num_classes], where column i is class id i. In eval mode these are scores whose argmax is
            the prediction. In training mode they are the logits of the heads. An unlearned class has `MASKED_LOGIT`.
        """
        features = self.forward_features(images)
        if self.training and self.stages:
            return self.compute_learned_logits(features)
        return pad_logits(self.forward_head(features).scores, self._min_output_size)

    def predict(self, images: Tensor) -> Prediction:
        """Return the scores, the selected stage and the logits of every head for `images`. Call `eval()` first."""
        return self.forward_head(self.forward_features(images))

    def forward_features(self, images: Tensor) -> Tensor:
        """Compute the input of `forward_head`: the result of `encode`, and any further features of the readout."""
        return self.encode(images)

    def compute_training_logits(self, features: Tensor) -> Tensor:
        """Compute the logits of `trainable_heads` by class id, shape [batch_size, num_classes]."""
        heads = self.trainable_heads
        return scatter_logits(self.compute_head_logits(features, heads), heads, self.num_classes)

    def compute_learned_logits(self, features: Tensor) -> Tensor:
        """Compute `compute_training_logits`, with the frozen heads' logits for the classes that only they have."""
        logits, trainable_heads = self.compute_training_logits(features), self.trainable_heads
        frozen_heads = self.stages[: -len(trainable_heads)]
        if not frozen_heads:
            return logits
        old_logits = scatter_logits(self.compute_head_logits(features, frozen_heads), frozen_heads, self.num_classes)
        columns = torch.cat([head.classes for head in trainable_heads])
        return old_logits.index_copy(1, columns, logits[:, columns])

    def compute_task_logits(self, features: Tensor, stage_mask: Tensor) -> Tensor:
        """Compute the logits by class id of the heads in `stage_mask`, shape [batch_size, num_stages]."""
        logits = mask_stages(self.compute_head_logits(features, self.stages), stage_mask)
        return scatter_logits(logits, self.stages, self.num_classes)

    def forward_head(self, features: Tensor, stage_mask: Tensor | None = None) -> Prediction:
        """Compute the prediction from a result of `forward_features`.

        Args:
            features: The features of a batch.
            stage_mask: The stages that may be selected for each image, shape [batch_size, num_stages]. Default: all.
        """
        heads = self.stages
        if not heads:
            logits = torch.empty(features.shape[0], 0, 0, device=features.device)
            return Prediction(logits.flatten(1), torch.full(features.shape[:1], -1, device=features.device), logits)
        logits = self.compute_head_logits(features, heads)
        if self.readout is not None and self.has_readout:
            scores = mask_stages(self.readout.combine_scores(features, heads, logits), stage_mask)
            stage = scores.amax(dim=2).argmax(dim=1)
        else:
            scores = mask_stages(logits, stage_mask)
            stage = self.select_stage(scores)
        return Prediction(scatter_logits(enforce_selected_stage(scores, stage), heads, self.num_classes), stage, logits)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Set `model` to eval mode within the context, then restore the mode of each submodule."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _get_device(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def _match_stages(model: StagedModel[Any], state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Create the heads and the readout of the `state` that is about to be loaded.

    Matching heads are kept, so that an optimizer's references to their parameters remain valid.
    """
    model.match_state(state, prefix)
    head_count = 0
    while (classes := state.get(f"{prefix}heads.{head_count}.classes")) is not None:
        if head_count >= len(model.heads) or model.stages[head_count].class_ids != classes.tolist():
            model.truncate_heads(head_count)
            model.add_head(classes.tolist())
        head_count += 1
    # A partial state without heads, such as pretrained weights of the encoder, leaves the heads unchanged.
    if head_count or all(
        prefix + name in state for name in model.state_dict() if not name.startswith(STAGE_STATE_PREFIXES)
    ):
        model.truncate_heads(head_count)
        readout_prefix = f"{prefix}readout."
        buffers = {
            name.removeprefix(readout_prefix): torch.empty_like(value, device=_get_device(model))
            for name, value in state.items()
            if name.startswith(readout_prefix)
        }
        model.readout = model.READOUT(buffers) if buffers else None
