"""The class-attention head of a stage, evaluated with folded weights.

The block has a single query, which is the same for every image. Therefore the key projection folds into the query, the
value projection is applied after the weighted sum, the affine transform of the first norm folds into both, and the last
layer of the MLP folds into the classifier. The result is exact, and no image token is projected.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from avalanche_esn_muc.data.token_cache import TOKEN_DTYPE
from avalanche_esn_muc.esn.encoder import NORM_EPS, normalize_tokens
from avalanche_esn_muc.esn.voting import VotingHead
from avalanche_esn_muc.models.heads import MASKED_LOGIT

MLP_RATIO = 0.5


class FoldedWeights(NamedTuple):
    """The weights of `apply_class_attention` for S stages with A attention heads each, and D = `embed_dim`.

    `folded_queries`, `value_weight`, `projection_weight` and `hidden_weight` have the compute dtype.

    Attributes:
        folded_queries: Shape [S * A, D]. The product with a normalized token is its attention score, up to a constant.
        query_token_score: The attention score of the query token itself, shape [S * A, 1].
        query_token_value: The value of the query token, shape [S * A, 1, D / A].
        value_weight: Shape [S * A, D / A, D].
        value_bias: Shape [S * A, 1, D / A].
        projection_weight: Shape [S, D, D].
        projection_bias: Includes the residual connection, shape [S, 1, D].
        norm_weight: The scale of the second norm, shape [S, 1, D].
        norm_bias: The shift of the second norm, shape [S, 1, D].
        hidden_weight: Shape [S, hidden_dim, D].
        hidden_bias: Shape [S, 1, hidden_dim].
        classifier_weight: Applies to the MLP's input and hidden layer, shape [S, max_classes, D + hidden_dim].
        classifier_bias: Padded with `MASKED_LOGIT`, shape [S, max_classes].
    """

    folded_queries: Tensor
    query_token_score: Tensor
    query_token_value: Tensor
    value_weight: Tensor
    value_bias: Tensor
    projection_weight: Tensor
    projection_bias: Tensor
    norm_weight: Tensor
    norm_bias: Tensor
    hidden_weight: Tensor
    hidden_bias: Tensor
    classifier_weight: Tensor
    classifier_bias: Tensor


class ClassAttentionHead(VotingHead):
    """The parameters of a pre-norm class-attention block (Touvron et al. 2021) and a linear classifier.

    Args:
        class_ids: The classes of the stage.
        token: The initial value of the learned query token, which is also a key and a value, shape [embed_dim].
        num_attention_heads: The number of attention heads.
    """

    def __init__(self, class_ids: Sequence[int], token: Tensor, num_attention_heads: int) -> None:
        super().__init__(class_ids)
        embed_dim, hidden_dim = len(token), int(len(token) * MLP_RATIO)
        self.num_attention_heads = num_attention_heads
        self.token = nn.Parameter(token.detach().to("cpu", torch.float32, copy=True))
        self.norm1, self.norm2 = nn.LayerNorm(embed_dim, NORM_EPS), nn.LayerNorm(embed_dim, NORM_EPS)
        self.q, self.v, self.proj = (nn.Linear(embed_dim, embed_dim) for _ in range(3))
        # A bias would add the same constant to the score of every key.
        self.k = nn.Linear(embed_dim, embed_dim, bias=False)
        self.mlp = nn.Sequential(nn.Linear(embed_dim, hidden_dim), nn.GELU(), nn.Linear(hidden_dim, embed_dim))
        self.classifier = nn.Linear(embed_dim, len(class_ids))

    def tie_block_weights(self, source: ClassAttentionHead) -> None:
        """Share all parameters except the classifier with `source`, and unfreeze them."""
        self.token = source.token
        for name, module in source.named_children():
            if module is not source.classifier:
                self.register_module(name, module)
        self.requires_grad_(True)

    def fold_weights(self, dtype: torch.dtype) -> FoldedWeights:
        """Compute the folded weights of this head (S = 1), with the compute dtype `dtype`."""
        head_count, scale, query_token = self.num_attention_heads, self.norm1.weight, normalize_tokens(self.token)
        hidden_layer, output_layer = cast(list[nn.Linear], self.mlp[::2])
        query = self.q(self.norm1(self.token)[None]).view(head_count, 1, -1)
        folded_queries = (query @ self.k.weight.unflatten(0, (head_count, -1)))[:, 0] * scale * query.shape[-1] ** -0.5
        query_token_value, shift = F.linear(torch.stack([query_token * scale, self.norm1.bias]), self.v.weight)
        classifier_weight = self.classifier.weight
        return FoldedWeights(
            folded_queries=folded_queries.to(dtype),
            query_token_score=folded_queries @ query_token[:, None],
            query_token_value=query_token_value.view(head_count, 1, -1),
            value_weight=(self.v.weight * scale).to(dtype).unflatten(0, (head_count, -1)),
            value_bias=(self.v.bias + shift).view(head_count, 1, -1),
            projection_weight=self.proj.weight.to(dtype)[None],
            projection_bias=(self.token + self.proj.bias)[None, None],
            norm_weight=self.norm2.weight[None, None],
            norm_bias=self.norm2.bias[None, None],
            hidden_weight=hidden_layer.weight.to(dtype)[None],
            hidden_bias=hidden_layer.bias[None, None],
            classifier_weight=torch.cat([classifier_weight, classifier_weight @ output_layer.weight], dim=1)[None],
            classifier_bias=self.classifier(output_layer.bias[None]),
        )


def fold_heads(heads: Sequence[ClassAttentionHead], dtype: torch.dtype) -> FoldedWeights:
    """Concatenate the folded weights of `heads`, so that each layer is one matrix product for all stages."""
    if len(heads) == 1:
        return heads[0].fold_weights(dtype)
    *block_weights, weights, biases = zip(*(head.fold_weights(dtype) for head in heads), strict=True)
    classifier_weight = pad_sequence([weight[0] for weight in weights], batch_first=True)
    classifier_bias = pad_sequence([bias[0] for bias in biases], batch_first=True, padding_value=MASKED_LOGIT)
    return FoldedWeights._make([*map(torch.cat, block_weights), classifier_weight, classifier_bias])


def apply_class_attention(tokens: Tensor, weights: FoldedWeights) -> Tensor:
    """Compute the logits of all stages in one pass over the tokens.

    Args:
        tokens: Normalized tokens, shape [batch_size, num_tokens, embed_dim].
        weights: The result of `fold_heads`.

    Returns:
        Shape [batch_size, num_stages, max_classes], padded with `MASKED_LOGIT`.
    """
    batch_size, dtype = tokens.shape[0], weights.folded_queries.dtype
    # On a CPU, conversion between the 16-bit dtypes is faster through float32.
    tokens = (tokens.float() if tokens.is_cpu and tokens.dtype == TOKEN_DTYPE else tokens).to(dtype)
    scores = F.linear(tokens, weights.folded_queries).mT
    attention = torch.cat([weights.query_token_score.expand(batch_size, -1, -1), scores], dim=2).softmax(dim=2)
    pooled_tokens = attention[:, :, 1:].to(dtype) @ tokens
    query_term = torch.addcmul(weights.value_bias, attention[:, :, :1].transpose(0, 1), weights.query_token_value)
    values = (query_term + pooled_tokens.transpose(0, 1).contiguous() @ weights.value_weight.mT).to(dtype)
    values = values.unflatten(0, (weights.projection_weight.shape[0], -1)).transpose(1, 2).flatten(2)
    token = weights.projection_bias + values @ weights.projection_weight.mT
    normalized_token = torch.addcmul(weights.norm_bias, normalize_tokens(token), weights.norm_weight)
    hidden = F.gelu(weights.hidden_bias + normalized_token.to(dtype) @ weights.hidden_weight.mT)
    features = torch.cat([token, hidden], dim=2)
    return torch.baddbmm(weights.classifier_bias[:, None], features, weights.classifier_weight.mT).transpose(0, 1)
