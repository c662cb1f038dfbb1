"""The frozen backbone that maps images to tokens, with optional prompt tokens and adapters."""

from contextlib import nullcontext
from copy import deepcopy
from itertools import zip_longest
from typing import Any, Self

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_esn_muc.data.token_cache import TOKEN_DTYPE
from avalanche_esn_muc.models.backbones import check_input
from avalanche_esn_muc.models.feature_maps import (
    check_feature_map,
    find_transformer_blocks,
    flatten_feature_map,
    pool_feature_map,
)
from avalanche_esn_muc.models.packed_linear import PackedLinear
from avalanche_esn_muc.models.stored_names import stored_as
from avalanche_esn_muc.models.timm_compat import embed_images, get_layer_settings, set_fused_attention
from avalanche_esn_muc.models.weight_cache import DerivedWeightCache
from avalanche_esn_muc.utils.device import Precision, autocast, choose_precision, has_fast_bfloat16
from avalanche_esn_muc.utils.hashing import hash_tensors

NORM_EPS = 1e-6
ADAPTER_DIM, ADAPTER_SCALE = 32, 0.1
MIN_ATTENTION_HEAD_DIM = 64


def normalize_tokens(tokens: Tensor) -> Tensor:
    """Apply layer normalization without the affine transform, which each head folds into its weights."""
    return F.layer_norm(tokens, tokens.shape[-1:], eps=NORM_EPS)


class Adapter(nn.Module):
    """A bottleneck in parallel with a block, after AdaptFormer (Chen et al. 2022). Its initial output is zero."""

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.down = nn.Linear(embed_dim, ADAPTER_DIM, bias=False)
        self.up = nn.Linear(ADAPTER_DIM, embed_dim, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reinitialize the weights."""
        self.down.reset_parameters()
        nn.init.zeros_(self.up.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        """Compute the residual for `tokens`, shape [batch_size, num_tokens, embed_dim], with the same shape."""
        residual: Tensor = self.up(ADAPTER_SCALE * self.down(normalize_tokens(tokens)).relu())
        return residual

    def add_residual(self, block: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """Add the residual for the input of `block` to its `output`, as a forward hook."""
        residual: Tensor = self(inputs[0])
        return output + residual


class Encoder(nn.Module):
    """A frozen timm network that returns normalized tokens. Only prompts and adapters are trainable.

    Token 0 summarizes the image. It is the class token if the network has one, otherwise the network's pooled feature.
    A timm `VisionTransformer` gives the output of its last block, and any other network that of `forward_features`.

    Args:
        network: The frozen network.
        image_size: The (height, width) of the model's preprocessing.
        num_prompts: The number of learned tokens that are appended to the input of a `VisionTransformer`'s first block.
        use_adapters: Whether to add an `Adapter` to each transformer block.

    Attributes:
        use_pooled_token: Whether the pooled feature is prepended to the network's tokens.
    """

    backbone: Any = stored_as("vit")

    def __init__(
        self, network: Any, image_size: tuple[int, int], num_prompts: int = 0, use_adapters: bool = False
    ) -> None:
        super().__init__()
        self.image_size, self.embed_dim = image_size, int(network.num_features)
        self.use_pooled_token = getattr(network, "cls_token", None) is None
        is_vit = isinstance(network, VisionTransformer)
        # The adapters are attached with hooks, which must not affect other users of the network.
        self.vit = deepcopy(network) if use_adapters and not is_vit else network
        self.prompts = nn.Parameter(torch.empty(num_prompts, self.embed_dim), requires_grad=num_prompts > 0)
        nn.init.normal_(self.prompts, std=0.02)
        self.adapters: Any = nn.ModuleList()
        if is_vit:
            self.adapters.extend(Adapter(self.embed_dim) for _ in network.blocks if use_adapters)
        elif use_adapters:
            self._attach_adapters()
        else:
            check_feature_map(network, image_size)
        self.adapters.requires_grad_(False)
        self._packed_weights = DerivedWeightCache()

    def _attach_adapters(self) -> None:
        embed_dims = find_transformer_blocks(self.backbone, self.image_size)
        if not embed_dims:
            raise ValueError(
                "adapters run in parallel with transformer blocks (modules with `attn` and `norm1`) that map a tensor "
                "of channels-last tokens to one of the same shape, "
                f"and the backbone {type(self.backbone).__name__} has none"
            )
        for block, embed_dim in embed_dims.items():
            self.adapters.append(Adapter(embed_dim))
            block.register_forward_hook(self.adapters[-1].add_residual)

    @property
    def num_attention_heads(self) -> int:
        """The number of attention heads of a stage's head: a ViT's own, otherwise the most with 64 channels or more."""
        if isinstance(self.backbone, VisionTransformer):
            return int(self.vit.blocks[0].attn.num_heads)
        head_counts = range(1, self.embed_dim // MIN_ATTENTION_HEAD_DIM + 1)
        return max((count for count in head_counts if self.embed_dim % count == 0), default=1)

    def create_query_token(self) -> Tensor:
        """Return the initial query of a stage's head, shape [embed_dim]: the class token, or else a random vector."""
        class_token: Tensor | None = getattr(self.backbone, "cls_token", None)
        if class_token is None or class_token.numel() != self.embed_dim:
            return 0.02 * torch.randn(self.embed_dim)
        return class_token.flatten()

    def compute_fingerprint(self, precision: Precision) -> str:
        """Return a hash of everything that determines the tokens, other than the image."""
        settings = self.image_size, self.use_pooled_token, choose_precision(precision, self.prompts.device)
        context = f"{self.backbone}{get_layer_settings(self.backbone)}{settings}"
        return hash_tensors(*self.parameters(), *self.buffers(), context=context)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._packed_weights.clear()
        self.backbone.eval()
        return self

    def forward(self, images: Tensor, precision: Precision) -> Tensor:
        """Map `images`, shape [batch_size, channels, height, width], to shape [batch_size, num_tokens, embed_dim]."""
        network = self.backbone
        check_input(network, images)
        is_cpu_bfloat16 = images.device.type == "cpu" and choose_precision(precision, images.device) == "bfloat16"
        use_packing = is_cpu_bfloat16 and has_fast_bfloat16(images.device) and not torch.compiler.is_compiling()
        with autocast(precision, images.device), PackedLinear(self._packed_weights) if use_packing else nullcontext():
            if isinstance(network, VisionTransformer):
                # In bfloat16 on a CPU, two matrix products take half the time of torch's fused attention.
                set_fused_attention(network, not is_cpu_bfloat16)
                tokens = self._run_vit_blocks(images)
                image_tokens = tokens[:, : tokens.shape[1] - len(self.prompts)]
                features = network.norm(image_tokens) if self.use_pooled_token else image_tokens
            else:
                features = network.forward_features(images)
                tokens = flatten_feature_map(network, features)
            if self.use_pooled_token:
                tokens = torch.cat([pool_feature_map(network, features)[:, None], tokens], dim=1)
        tokens = normalize_tokens(tokens.float())
        # Rounding here makes cached and uncached tokens identical. Gradients would underflow in float16.
        return tokens if tokens.requires_grad else tokens.to(TOKEN_DTYPE)

    def _run_vit_blocks(self, images: Tensor) -> Tensor:
        tokens = torch.cat([embed_images(self.backbone, images), self.prompts.expand(images.shape[0], -1, -1)], dim=1)
        for block, adapter in zip_longest(self.backbone.blocks, self.adapters):
            tokens = block(tokens) if adapter is None else block(tokens) + adapter(tokens)
        return tokens
