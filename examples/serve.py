"""Classifying an image with a bundle, without JAX: python serve.py BUNDLE IMAGE

It needs only `pip install onnxruntime pillow`.
"""

import argparse
import json
import sys
from pathlib import Path

import onnxruntime

parser = argparse.ArgumentParser(description="Classifies an image with a bundle.")
parser.add_argument("bundle", type=Path, help="the folder with bundle.json")
parser.add_argument("image", type=Path)
arguments = parser.parse_args()
bundle, image = arguments.bundle, arguments.image
if not (bundle / "bundle.json").is_file():
    parser.error(f"Give the folder with bundle.json: export's OUT, or adapt's OUT/bundle. {bundle} has none.")
if not image.is_file():
    parser.error(f"{image} is not a file.")

sys.path.insert(0, str(bundle))
from preprocess import load  # noqa: E402 - the bundle's own decoder

about = json.loads((bundle / "bundle.json").read_text())
pixels = load(image, about["image_size"], about["preprocess"])
(outputs,) = onnxruntime.InferenceSession(bundle / "model.onnx").run(["probabilities"], {"images": pixels[None]})

probabilities = dict(zip(about["classes"], outputs[0].tolist(), strict=True))
answer = {"probabilities": probabilities}
if about["threshold"] is not None:
    answer["above_threshold"] = sum(probabilities[name] for name in about["positive_classes"]) >= about["threshold"]
print(json.dumps(answer))
