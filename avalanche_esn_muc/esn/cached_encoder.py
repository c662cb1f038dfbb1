"""The encoder of an `ESNModel`, memoized by a token cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from avalanche_esn_muc.data.device_loader import split_indices
from avalanche_esn_muc.data.token_cache import TokenCache
from avalanche_esn_muc.esn.model import ESNModel
from avalanche_esn_muc.esn.views import ImageView, TensorView
from avalanche_esn_muc.utils.device import copy_to_device
from avalanche_esn_muc.utils.progress import track_progress

# On a CPU, the activations of a larger batch exceed the processor's caches.
CPU_CHUNK_SIZE, ACCELERATOR_CHUNK_SIZE = 8, 256


class CachedEncoder:
    """A memoized `model.encode`. Create a new instance whenever the weights of the encoder change."""

    def __init__(self, model: ESNModel, cache: TokenCache) -> None:
        self.model, self.cache, self.device = model, cache, model.encoder.prompts.device
        self.chunk_size = CPU_CHUNK_SIZE if self.device.type == "cpu" else ACCELERATOR_CHUNK_SIZE
        cache.use_encoder(model.encoder.compute_fingerprint(model.precision), model.encoder.embed_dim, self.device)

    def store(self, view: ImageView) -> None:
        """Cache the tokens of all images of `view`."""
        for rows in track_progress(split_indices(range(len(view.keys)), self.chunk_size), "Encoding"):
            self._get_or_encode(view, rows, keep=True)

    def encode(self, images: Tensor, *, keep: bool) -> Tensor:
        """Return `model.encode(images)`, shape [batch_size, num_tokens, embed_dim]. If `keep`, cache the misses."""
        return self.encode_rows(TensorView(images), range(len(images)), keep=keep)

    def encode_rows(self, view: ImageView, rows: Sequence[int], *, keep: bool) -> Tensor:
        """Return the same as `encode` for `rows` of `view`, loading only the images that are not cached."""
        if located := self.cache.locate([view.keys[row] for row in rows]):
            storage, slots = located
        else:
            storage = torch.stack([tokens.to(self.device) for tokens in self._get_or_encode(view, rows, keep)])
            slots = torch.arange(len(rows))
        token_count = storage.shape[1]
        token_indices = torch.arange(token_count)[self.model.sample_token_indices(token_count)]
        flat_indices = copy_to_device((slots[:, None] * token_count + token_indices).flatten(), storage.device)
        return storage.flatten(0, 1).index_select(0, flat_indices).view(len(rows), len(token_indices), -1)

    @torch.no_grad()
    def _get_or_encode(self, view: ImageView, rows: Sequence[int], keep: bool) -> list[Tensor]:
        row_by_key = {view.keys[row]: row for row in rows}
        tokens_by_key = {key: tokens for key in row_by_key if (tokens := self.cache.get(key)) is not None}
        missing_rows = [row for key, row in row_by_key.items() if key not in tokens_by_key]
        for start in range(0, len(missing_rows), self.chunk_size):
            chunk = missing_rows[start : start + self.chunk_size]
            images = view.load_images(chunk)
            chunk_tokens = self.model.encoder(images.to(self.device), self.model.precision)
            for row, key, tokens in zip(chunk, view.compute_loaded_keys(chunk, images), chunk_tokens, strict=True):
                tokens_by_key[view.keys[row]] = tokens
                if keep and key == view.keys[row]:
                    self.cache.put(key, tokens)
        return [tokens_by_key[view.keys[row]] for row in rows]
