"""A content-addressed cache of ViT tokens, with a memory tier and a disk tier."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import psutil
import torch
import xxhash
from torch import Tensor

from avalanche_esn_muc.utils.files import write_atomically
from avalanche_esn_muc.utils.scratch_file import ScratchFile
from avalanche_esn_muc.utils.validation import check_at_least

# Normalized values are at most sqrt(embed_dim), so float16 cannot overflow, and it has three more bits than bfloat16.
TOKEN_DTYPE = torch.float16
CHECKSUM_BYTES = 8
MIN_SLOT_COUNT = 512
# A job on a shared machine gets a small fraction of its RAM. This fits one stage and the test set of CIFAR-100.
MAX_DEFAULT_MEMORY_BYTES = 6 * 10**9


class TokenCache:
    """The cache of ESN's encoded images. An image that fits in neither tier is encoded on each use.

    Args:
        folder: A directory that persists the tokens of every image for later runs. Concurrent runs may share it.
            Default: tokens that do not fit in memory go to an unnamed temporary file, which ends with the process.
        memory_bytes: Capacity of the in-memory cache, in bytes. Default: 50% of free device memory on CUDA, otherwise
            25% of system RAM, at most 6 GB.
        disk_bytes: Capacity of the directory, in bytes. Default: its current size plus 50% of free disk space.
        keep_stages: Whether the tokens of a stage's training images remain in `folder` after the stage.
    """

    def __init__(
        self,
        folder: str | PathLike[str] | None = None,
        *,
        memory_bytes: int | None = None,
        disk_bytes: int | None = None,
        keep_stages: bool = True,
    ) -> None:
        check_at_least(0, memory_bytes=memory_bytes, disk_bytes=disk_bytes)
        self.cache_directory = None if folder is None else Path(folder).expanduser().absolute()
        self.memory_bytes, self.disk_bytes = memory_bytes, disk_bytes
        self.retain_training_tokens = keep_stages and folder is not None
        self._encoder_fingerprint = ""
        self._embed_dim = 0
        self._storage_device = torch.device("cpu")
        self._reset()

    def __len__(self) -> int:
        """Return the number of images whose tokens are in memory or were written to disk by this instance."""
        return len(self._slot_by_key.keys() | self._file_sizes.keys())

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle contains the settings and no tokens.
        capacities = {"memory_bytes": self.memory_bytes, "disk_bytes": self.disk_bytes}
        return partial(TokenCache, self.cache_directory, keep_stages=self.retain_training_tokens, **capacities), ()

    def use_encoder(self, fingerprint: str, embed_dim: int, device: torch.device) -> None:
        """Restrict the cache to the tokens of the encoder with `fingerprint`, which runs on `device`."""
        storage_device = device if device.type == "cuda" else torch.device("cpu")
        if self._encoder_fingerprint not in ("", fingerprint) or storage_device != self._storage_device:
            self._storage_device = storage_device
            self._reset()
        self._encoder_fingerprint, self._embed_dim = fingerprint, embed_dim

    def get(self, key: str) -> Tensor | None:
        """Return the tokens for the image hash `key`, shape [num_tokens, embed_dim], or None if missing or corrupt."""
        if key in self._slot_by_key:
            return self._storage[self._slot_by_key[key]]
        tokens = self._read_file(key) if self.cache_directory or key in self._file_sizes else None
        if tokens is not None and self.cache_directory:
            self._store_in_memory(key, tokens)
        return tokens

    def locate(self, keys: Sequence[str]) -> tuple[Tensor, Tensor] | None:
        """Return the memory tier, shape [num_slots, num_tokens, embed_dim], and the slots of `keys` if it has all."""
        slots = [self._slot_by_key.get(key) for key in keys]
        return None if None in slots else (self._storage, torch.tensor(slots))

    def put(self, key: str, tokens: Tensor) -> None:
        """Store a copy of `tokens`, shape [num_tokens, embed_dim], if a tier has free capacity."""
        if not self._store_in_memory(key, tokens) or self.cache_directory:
            self._write_file(key, tokens)

    def release(self, keys: Iterable[str]) -> None:
        """Evict `keys` from memory, and from disk unless `retain_training_tokens` is set."""
        for key in keys:
            if key in self._slot_by_key:
                self._free_slots.append(self._slot_by_key.pop(key))
            if not self.retain_training_tokens and (self.cache_directory or key in self._file_sizes):
                self._free_disk_bytes += self._file_sizes.pop(key, 0)
                self._scratch_file.delete(key)
                if self.cache_directory:
                    self._get_path(key).unlink(missing_ok=True)

    def _reset(self) -> None:
        self._storage = torch.empty(0)
        self._slot_by_key: dict[str, int] = {}
        self._free_slots: list[int] = []
        self._file_sizes: dict[str, int] = {}
        if self._storage_device.type == "cuda":
            default_memory_bytes = torch.cuda.mem_get_info(self._storage_device)[0] // 2
        else:
            default_memory_bytes = min(psutil.virtual_memory().total // 4, MAX_DEFAULT_MEMORY_BYTES)
        self._max_memory_bytes = default_memory_bytes if self.memory_bytes is None else self.memory_bytes
        self._root = self.cache_directory or Path(tempfile.gettempdir())
        self._scratch_file = ScratchFile()
        if self.disk_bytes is None:
            existing_path = next(path for path in (self._root, *self._root.parents) if path.exists())
            if not existing_path.is_dir():
                raise ValueError(f"the cache requires a directory, but {existing_path} is a file")
            self._free_disk_bytes = shutil.disk_usage(existing_path).free // 2
        else:
            paths = self.cache_directory.glob("*/*/*.tokens") if self.cache_directory else ()
            used_bytes = sum(path.stat().st_size for path in paths)
            self._free_disk_bytes = self.disk_bytes - used_bytes

    def _get_path(self, key: str) -> Path:
        return self._root / self._encoder_fingerprint / key[:2] / f"{key}.tokens"

    def _store_in_memory(self, key: str, tokens: Tensor) -> bool:
        # The slots have one size, and a convolutional backbone gives other token counts at other resolutions.
        if len(self._storage) and tokens.shape != self._storage.shape[1:]:
            return False
        if key not in self._slot_by_key and (self._free_slots or self._grow_storage(tokens)):
            self._slot_by_key[key] = self._free_slots.pop()
            self._storage[self._slot_by_key[key]] = tokens
        return key in self._slot_by_key

    def _grow_storage(self, tokens: Tensor) -> bool:
        """Double the number of slots for tensors like `tokens`, and return False if the memory tier is full."""
        old_count, new_count = len(self._storage), self._max_memory_bytes // tokens.nbytes
        if new_count <= old_count:
            return False
        # Each size is the capacity divided by a power of two, so the written part of both copies fits the capacity.
        while new_count // 2 > max(old_count, MIN_SLOT_COUNT - 1):
            new_count //= 2
        storage = tokens.new_empty(new_count, *tokens.shape, device=self._storage_device)
        if old_count:
            storage[:old_count] = self._storage
        self._storage, self._free_slots = storage, list(reversed(range(old_count, new_count)))
        return True

    def _compute_checksum(self, key: str, payload: bytes | memoryview) -> bytes:
        # Seeding with the key also detects an intact file under the wrong name.
        return xxhash.xxh3_64_digest(payload, seed=int(key[:16], 16))

    def _read_file(self, key: str) -> Tensor | None:
        try:
            stored = self._get_path(key).read_bytes() if self.cache_directory else self._scratch_file.read(key)
        except OSError:
            return None
        content = memoryview(bytearray(stored))
        payload = content[:-CHECKSUM_BYTES]
        if content[-CHECKSUM_BYTES:] != self._compute_checksum(key, payload):
            return None
        return torch.frombuffer(payload, dtype=TOKEN_DTYPE).view(-1, self._embed_dim)

    def _write_file(self, key: str, tokens: Tensor) -> None:
        file_size = tokens.nbytes + CHECKSUM_BYTES
        if file_size > self._free_disk_bytes:
            return
        payload = tokens.cpu().numpy().tobytes()
        # With a full or read-only disk, the image is encoded again on its next use.
        with suppress(OSError):
            content = payload + self._compute_checksum(key, payload)
            if self.cache_directory:
                write_atomically(self._get_path(key), content, durable=False)
            else:
                self._scratch_file.write(key, content)
            self._free_disk_bytes -= file_size
            self._file_sizes[key] = file_size
