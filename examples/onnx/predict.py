"""Classify images with the result of `esn-muc export`, using only ONNX Runtime, NumPy and Pillow.

python predict.py MODEL.onnx IMAGE...
"""

import json
import sys
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def load_pixels(path: str, rule: dict[str, Any]) -> np.ndarray:
    """Apply the metadata's `resizing` rule, and return float32 values in [0, 1] of shape [3, height, width]."""
    with Image.open(path) as file_image:
        image = ImageOps.exif_transpose(file_image)
    if image.mode.startswith(("I", "F")):
        low, high = rule["intensity_range"]["float" if image.mode == "F" else "integer"]
        levels = (np.asarray(image, np.float64) - low) * 256 / (high - low)
        image = Image.fromarray(np.nan_to_num(levels).clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, rule["background"]), image.convert("RGBA"))
    image = image.convert("RGB").convert(rule["color_mode"])
    width, height, shorter_side = rule["width"], rule["height"], rule["shorter_side"]
    size = [shorter_side * side // min(image.size) for side in image.size] if shorter_side else [width, height]
    left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
    image = image.resize(size, Image.Resampling[rule["interpolation"].upper()])
    image = image.crop((left, top, left + width, top + height))
    return np.asarray(image.convert("RGB"), np.float32).transpose(2, 0, 1) / 255


class Classifier:
    """An exported model with its metadata."""

    def __init__(self, model_path: str) -> None:
        self.session = onnxruntime.InferenceSession(model_path)
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.class_names = json.loads(metadata["class_names"])
        self.resizing = json.loads(metadata["resizing"])
        self.known_threshold = json.loads(metadata["known_threshold"])

    def predict(self, image_paths: list[str]) -> list[dict[str, Any]]:
        """Classify the images as one batch, and return one dictionary for each."""
        images = np.stack([load_pixels(path, self.resizing) for path in image_paths])
        outputs = self.session.run(["probabilities", "known_score"], {"images": images})
        return [
            {
                "path": path,
                "label": self.class_names[probabilities.argmax()],
                "confidence": float(probabilities.max()),
                "known_score": float(known_score),
                "is_known": float(known_score) >= self.known_threshold,
                "probabilities": probabilities.tolist(),
            }
            for path, probabilities, known_score in zip(image_paths, *outputs, strict=True)
        ]


if __name__ == "__main__":
    classifier = Classifier(sys.argv[1])
    for image_path in sys.argv[2:]:
        print(json.dumps(classifier.predict([image_path])[0]))
