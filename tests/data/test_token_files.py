"""The files of a token cache that has no directory."""

import tempfile

import torch

from avalanche_esn_muc import TokenCache


def test_tokens_on_disk_have_no_file_name_that_a_kill_could_leave(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    cache, tokens = TokenCache(memory_bytes=0), torch.randn(4, 5, 8).half()
    cache.use_encoder("encoder", 8, torch.device("cpu"))
    for index in range(3):
        cache.put(f"{index:032x}", tokens[index])
    cache.release([f"{1:032x}"])
    cache.put(f"{3:032x}", tokens[3])
    assert cache.get(f"{1:032x}") is None and not list(tmp_path.iterdir())
    assert all(cache.get(f"{index:032x}").equal(tokens[index]) for index in (0, 2, 3))
