"""A frozen backbone with one class-attention head per stage."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from avalanche_esn_muc.data.preprocessing import Preprocessing
from avalanche_esn_muc.esn.encoder import Encoder
from avalanche_esn_muc.esn.head import ClassAttentionHead, apply_class_attention, fold_heads
from avalanche_esn_muc.esn.voting import VotingModel
from avalanche_esn_muc.models.backbones import PAPER_BACKBONE, ImageSize, load_frozen_backbone
from avalanche_esn_muc.models.ridge import RidgeReadout
from avalanche_esn_muc.models.weight_cache import DerivedWeightCache
from avalanche_esn_muc.utils.device import Precision, choose_dtype
from avalanche_esn_muc.utils.validation import check_at_least


class ESNModel(VotingModel[ClassAttentionHead]):
    """The standard model of `ESN`, in which the heads of all stages share one forward pass of a frozen backbone.

    Args:
        backbone: The timm name of a pretrained network, or a timm network, which is frozen in place.
        image_size: The input resolution in pixels, as a side or as (height, width), with the normalization of the
            pretrained weights. Default: the resolution of the pretrained weights.
        adapters: Whether to add an adapter to each transformer block. Adapters are trained before the first stage, then
            frozen.
        prompts: The number of learned tokens that are added to the input of a timm `VisionTransformer`. While they are
            trained, each step runs the forward and backward pass of the backbone.
        train_prompts: "first" trains the prompts in the first stage only, which keeps stages isolated. "every" trains
            them in every stage, as in the authors' code.
        tokens_per_step: The number of randomly sampled tokens per image in a training step, or None for all.
            Predictions always use all tokens.
        share_block: Whether all stages share one class-attention block that remains trainable (Table 5, row 3).
        preprocessing: Defines the resolution, `train_transform` and `eval_transform`, as an alternative to
            `image_size`. Default: that of the pretrained weights.
        precision: The precision of the large matrix products. "auto" is bfloat16 if that is faster on the device,
            otherwise float32.

    Examples:
        >>> model = ESNModel("vit_small_patch16_224.augreg_in21k_ft_in1k")
        >>> SplitCIFAR100(10, train_transform=model.train_transform, eval_transform=model.eval_transform)
    """

    PRETRAINED = "encoder.vit"
    READOUT = RidgeReadout

    def __init__(
        self,
        backbone: str | nn.Module = PAPER_BACKBONE,
        *,
        image_size: ImageSize | None = None,
        adapters: bool = False,
        prompts: int = 0,
        train_prompts: Literal["first", "every"] = "first",
        tokens_per_step: int | None = 24,
        share_block: bool = False,
        preprocessing: Preprocessing | None = None,
        precision: Precision = "auto",
    ) -> None:
        check_at_least(0, prompts=prompts)
        check_at_least(1, tokens_per_step=tokens_per_step)
        if train_prompts not in ("first", "every"):
            raise ValueError(f"train_prompts must be 'first' or 'every', got {train_prompts!r}")
        frozen_backbone = load_frozen_backbone(backbone, image_size, preprocessing, vit_only=prompts > 0)
        super().__init__(frozen_backbone.preprocessing, precision)
        self.encoder = Encoder(frozen_backbone.network, self.preprocessing.size, prompts, adapters)
        self.checkpoint = frozen_backbone.weights_id
        self.share_block = share_block
        self.train_prompts = train_prompts
        self.tokens_per_step = tokens_per_step
        self._folded_weights = DerivedWeightCache()
        self.register_load_state_dict_post_hook(_clear_folded_weights)

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "adapters": len(self.encoder.adapters) > 0,
            "prompts": len(self.encoder.prompts),
            "train_prompts": self.train_prompts,
            "tokens_per_step": self.tokens_per_step,
            "share_block": self.share_block,
        }

    def encode(self, images: Tensor) -> Tensor:
        """Map `images`, shape [batch_size, channels, height, width], to shape [batch_size, num_tokens, embed_dim]."""
        tokens: Tensor = self.encoder(images, self.precision)
        return tokens[:, self.sample_token_indices(tokens.shape[1])]

    def sample_token_indices(self, token_count: int) -> Tensor | slice:
        """Sample `tokens_per_step` of `token_count` indices in training mode. Otherwise return a slice of all."""
        if self.training and self.tokens_per_step is not None and self.tokens_per_step < token_count:
            return torch.randperm(token_count)[: self.tokens_per_step]
        return slice(None)

    def is_encoder_trainable(self, stage_index: int) -> bool:
        """Return whether the prompts or any unfrozen backbone parameters are trained in stage `stage_index`."""
        is_backbone_trainable = any(parameter.requires_grad for parameter in self.pretrained.parameters())
        return is_backbone_trainable or self._are_prompts_trainable(stage_index)

    def _are_prompts_trainable(self, stage_index: int) -> bool:
        return len(self.encoder.prompts) > 0 and (self.train_prompts == "every" or stage_index == 0)

    def add_head(self, class_ids: Sequence[int]) -> None:
        self.encoder.prompts.requires_grad_(self._are_prompts_trainable(len(self.heads)))
        super().add_head(class_ids)

    def create_head(self, class_ids: Sequence[int]) -> ClassAttentionHead:
        head = ClassAttentionHead(class_ids, self.encoder.create_query_token(), self.encoder.num_attention_heads)
        if self.share_block and self.stages:
            head.tie_block_weights(self.stages[-1])
        return head

    def compute_head_logits(self, features: Tensor, heads: Sequence[ClassAttentionHead]) -> Tensor:
        dtype = choose_dtype(self.precision, features.device)
        if self.training or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return apply_class_attention(features, fold_heads(heads, dtype))
        parameters = (parameter for head in heads for parameter in head.parameters())
        weights = self._folded_weights.get((dtype, *heads), parameters, lambda: fold_heads(heads, dtype))
        return apply_class_attention(features, weights)

    def train(self, mode: bool = True) -> Self:
        self._folded_weights.clear()
        super().train(mode)
        return self

    def get_mutable_state(self) -> dict[str, Tensor]:
        return {name: value.detach() for name, value in self.named_parameters() if value.requires_grad}


def _clear_folded_weights(model: ESNModel, _: Any) -> None:
    # load_state_dict(assign=True) replaces the parameters without changing the versions that the cache checks.
    model._folded_weights.clear()
