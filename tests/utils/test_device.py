"""The selection of the precision."""

import pytest
import torch

from avalanche_esn_muc.utils.device import choose_precision


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("AMD EPYC", [], "float32"),
        ("AMD EPYC", ["avx512_bf16"], "bfloat16"),
        ("Intel Xeon", ["avx512_bf16"], "float32"),
        ("Intel Xeon", ["avx512_bf16", "amx_bf16"], "bfloat16"),
    ],
)
def test_cpu_uses_bfloat16_only_where_faster(name, flags, expected, monkeypatch):
    monkeypatch.setattr(
        "avalanche_esn_muc.utils.device._CPU_CAPABILITIES", {"cpu_name": name} | dict.fromkeys(flags, True)
    )
    assert choose_precision("auto", torch.device("cpu")) == expected
