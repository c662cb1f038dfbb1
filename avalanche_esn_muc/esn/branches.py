"""The alternative architectures of ESN's Table 7, in which each stage has a separate forward pass over the image."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn

from avalanche_esn_muc.data.preprocessing import Preprocessing
from avalanche_esn_muc.esn.voting import VotingHead, VotingModel
from avalanche_esn_muc.models.backbones import (
    PAPER_BACKBONE,
    FrozenBackbone,
    ImageSize,
    check_input,
    load_frozen_backbone,
)
from avalanche_esn_muc.models.heads import stack_logits
from avalanche_esn_muc.models.stored_names import stored_as
from avalanche_esn_muc.models.timm_compat import embed_images
from avalanche_esn_muc.utils.device import Precision, autocast
from avalanche_esn_muc.utils.validation import check_at_least

BRANCH_STORED_NAME = "own"


class Branch(VotingHead):
    """The feature extraction parameters of one stage, and a linear classifier.

    Args:
        class_ids: The classes of the stage.
        extractor_weights: The prompt tokens (VPT) or the network (DER) of the stage.
        feature_dim: The input size of the classifier.

    Attributes:
        prompt_tokens: For VPT, shape [num_blocks, num_prompts, embed_dim].
        network: For DER, a copy of the backbone.
    """

    prompt_tokens: Tensor = stored_as(BRANCH_STORED_NAME)
    network: Any = stored_as(BRANCH_STORED_NAME)

    def __init__(self, class_ids: Sequence[int], extractor_weights: nn.Module | nn.Parameter, feature_dim: int) -> None:
        super().__init__(class_ids)
        setattr(self, BRANCH_STORED_NAME, extractor_weights)
        self.classifier = nn.Linear(feature_dim, len(class_ids))

    def train(self, mode: bool = True) -> Self:
        """Set the mode. A frozen branch remains in eval mode, so that its BatchNorm statistics do not change."""
        return super().train(mode and self.classifier.weight.requires_grad)


class BranchModel(VotingModel[Branch]):
    """The base class of models that have a frozen backbone and one `Branch` per stage."""

    PRETRAINED = "backbone"

    def __init__(self, backbone: FrozenBackbone, precision: Precision) -> None:
        super().__init__(backbone.preprocessing, precision)
        self.backbone, self.checkpoint = backbone.network, backbone.weights_id

    @abstractmethod
    def compute_branch_features(self, images: Tensor, branch: Branch) -> Any:
        """Map `images`, shape [batch_size, channels, height, width], to shape [batch_size, feature_dim]."""

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self

    def encode(self, images: Tensor) -> Tensor:
        """Validate and return `images`, since the branches share no computation."""
        check_input(self.backbone, images)
        return images

    def compute_head_logits(self, features: Tensor, heads: Sequence[Branch]) -> Tensor:
        with autocast(self.precision, features.device):
            outputs = [self.compute_branch_features(features, head) for head in heads]
        return stack_logits([head.classifier(output.float()) for head, output in zip(heads, outputs, strict=True)])

    def get_mutable_state(self) -> dict[str, Tensor]:
        return dict(self.heads[-1].state_dict(prefix=f"heads.{len(self.heads) - 1}.")) if self.stages else {}


class ESNVPTModel(BranchModel):
    """A frozen ViT with separate prompt tokens for each stage at every block (Jia et al. 2022).

    Args:
        backbone: The timm name of a pretrained ViT, or a timm `VisionTransformer`, which is frozen in place.
        prompts: The number of prompt tokens per block. The default gives the paper's 0.2 million parameters on ViT-B.
        image_size: As in `ESNModel`.
        preprocessing: As in `ESNModel`.
        precision: As in `ESNModel`.
    """

    def __init__(
        self,
        backbone: str | nn.Module = PAPER_BACKBONE,
        *,
        prompts: int = 20,
        image_size: ImageSize | None = None,
        preprocessing: Preprocessing | None = None,
        precision: Precision = "auto",
    ) -> None:
        check_at_least(1, prompts=prompts)
        super().__init__(load_frozen_backbone(backbone, image_size, preprocessing, vit_only=True), precision)
        self.num_prompts = prompts

    @property
    def settings(self) -> dict[str, Any]:
        return {"prompts": self.num_prompts}

    def create_head(self, class_ids: Sequence[int]) -> Branch:
        vit = self.backbone
        # Unit variance: the LayerNorm of a block amplifies the gradient of small prompts until they diverge.
        prompt_tokens = nn.Parameter(torch.randn(len(vit.blocks), self.num_prompts, vit.embed_dim))
        return Branch(class_ids, prompt_tokens, vit.embed_dim)

    def compute_branch_features(self, images: Tensor, branch: Branch) -> Any:
        vit = self.backbone
        tokens = embed_images(vit, images)
        for block, prompts in zip(vit.blocks, branch.prompt_tokens, strict=True):
            tokens = block(torch.cat([tokens, prompts.expand(images.shape[0], -1, -1)], dim=1))[:, : -self.num_prompts]
        return vit.forward_head(vit.norm(tokens), pre_logits=True)


class ESNDERModel(BranchModel):
    """A fine-tuned copy of the whole pretrained network for each stage (after Yan et al. 2021).

    Args:
        backbone: The timm name of any pretrained classifier, or such a network, which is frozen in place.
        image_size: As in `ESNModel`.
        preprocessing: As in `ESNModel`.
        precision: As in `ESNModel`.
    """

    def __init__(
        self,
        backbone: str | nn.Module = PAPER_BACKBONE,
        *,
        image_size: ImageSize | None = None,
        preprocessing: Preprocessing | None = None,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(load_frozen_backbone(backbone, image_size, preprocessing), precision)

    def create_head(self, class_ids: Sequence[int]) -> Branch:
        return Branch(class_ids, deepcopy(self.backbone).requires_grad_(True), self.backbone.head_hidden_size)

    def compute_branch_features(self, images: Tensor, branch: Branch) -> Any:
        return branch.network.forward_head(branch.network.forward_features(images), pre_logits=True)
