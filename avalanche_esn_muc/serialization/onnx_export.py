"""Export of a trained model as one ONNX file, which runs without torch."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_esn_muc.data.preprocessing import Preprocessing, normalize_pixels
from avalanche_esn_muc.models.confidence import get_known_threshold, predict_with_confidence
from avalanche_esn_muc.models.staged_model import StagedModel
from avalanche_esn_muc.serialization.saved_models import check_class_names, load_model
from avalanche_esn_muc.utils.files import write_atomically

MAX_FILE_BYTES = 2**31 - 1
"""The size limit of a Protocol Buffers message."""
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
"""The weights of red, green and blue in Pillow's conversion to grayscale (ITU-R 601-2)."""


class _InferenceGraph(nn.Module):
    """Map RGB images in [0, 1], shape [batch_size, 3, height, width], to `probabilities` and `known_score`."""

    def __init__(self, model: StagedModel[Any]) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if len(self.model.preprocessing.mean) == 1:
            images = (images * torch.tensor(LUMA_WEIGHTS)[:, None, None]).sum(dim=1, keepdim=True)
        prediction = predict_with_confidence(self.model, normalize_pixels(255 * images, self.model.preprocessing))
        return prediction.probabilities.float(), prediction.known_score.float()


def export_model(
    model_or_run_directory: StagedModel[Any] | str | PathLike[str], output_path: str | PathLike[str]
) -> None:
    """Write a trained model as one float32 ONNX file with its backbone and normalization, and no training statistics.

    The graph maps `images`, float32 of shape [batch, 3, height, width] in [0, 1], to `probabilities`, shape
    [batch, num_classes], and `known_score`, shape [batch]. The metadata holds `class_names`, `resizing` and
    `known_threshold` as JSON.

    Args:
        model_or_run_directory: A model, which is not modified, or the directory of a saved model or a finished run.
        output_path: The file to write. An existing file is replaced atomically if its name ends in `.onnx`.

    Raises:
        ModuleNotFoundError: If the extra `onnx` is not installed.
        ValueError: If the model is untrained or exceeds 2 GiB, or `output_path` is a directory or another kind of file.
    """
    if find_spec("onnx") is None or find_spec("onnxscript") is None:
        raise ModuleNotFoundError("export requires the extra `onnx`: pip install 'avalanche-esn-muc[onnx]'")
    output_path = Path(output_path).expanduser()
    if output_path.is_dir() or (output_path.exists() and output_path.suffix != ".onnx"):
        raise ValueError(f"{output_path} exists and is not an .onnx file; choose another output path")
    if isinstance(model_or_run_directory, nn.Module):
        model = deepcopy(model_or_run_directory).cpu()
    else:
        model = load_model(model_or_run_directory)
    if not model.stages:
        raise ValueError("the model has no trained stage, so there is nothing to export")
    check_class_names(model)
    # ONNX Runtime has few bfloat16 kernels.
    model.precision = "float32"
    onnx_model = _convert_model(model)
    for key, value in _create_metadata(model).items():
        onnx_model.metadata_props.add(key=key, value=json.dumps(value))
    write_atomically(output_path, onnx_model.SerializeToString())


def _convert_model(model: StagedModel[Any]) -> Any:
    """Trace `model`, and return an `onnx.ModelProto` with only the tensors that its predictions use."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    # torch.export would treat an example batch size of 1 as a constant.
    images = torch.zeros(2, 3, *model.preprocessing.size)
    with _silence_exporter():
        program: Any = torch.onnx.export(
            _InferenceGraph(model).requires_grad_(False).eval(),
            (images,),
            input_names=["images"],
            output_names=["probabilities", "known_score"],
            dynamic_shapes=[{0: torch.export.Dim("batch")}],
            verbose=False,
        )
    weight_bytes = sum(value.const_value.nbytes for value in program.model.graph.initializers.values())
    if weight_bytes > MAX_FILE_BYTES:
        raise ValueError(f"an ONNX file holds at most 2 GiB, but the model's weights take {weight_bytes / 2**30:.1f}")
    # The exporter annotates each node with a stack trace, which contains paths of this machine.
    ClearMetadataAndDocStringPass()(program.model)
    return program.model_proto


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Suppress the exporter's warnings about its own internals, on which the user cannot act."""
    disabled_level = logging.root.manager.disable
    logging.disable(max(disabled_level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled_level)


def _create_metadata(model: StagedModel[Any]) -> dict[str, Any]:
    # JSON has no infinity, so an uncalibrated model gets the lowest float32.
    known_threshold = max(get_known_threshold(model), torch.finfo(torch.float32).min)
    return {
        "class_names": list(model.class_names or map(str, range(model.num_classes)))[: model.num_classes],
        "resizing": _describe_resizing(model.preprocessing),
        "known_threshold": known_threshold,
    }


def _describe_resizing(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the steps of `read_image` and `eval_transform` that precede the graph, in the order of application."""
    height, width = preprocessing.size
    intensity_range = preprocessing.intensity_range
    # Without a stored range, 16-bit integers lose their low byte, and floats are 8-bit levels.
    ranges = [intensity_range] * 2 if isinstance(intensity_range, tuple) else [(0, 2**16), (0, 2**8)]
    return {
        "exif_transpose": True,
        "intensity_range": dict(zip(("integer", "float"), ranges, strict=True)),
        "background": "white",
        "color_mode": "RGB" if len(preprocessing.mean) == 3 else "L",
        "interpolation": "bicubic",
        "shorter_side": preprocessing.resize,
        "height": height,
        "width": width,
    }
