"""Classifying an image with a bundle, without JAX: python serve.py BUNDLE IMAGE

It needs only `pip install onnxruntime pillow`.
"""

import json
import sys
from pathlib import Path

import onnxruntime

bundle, image = map(Path, sys.argv[1:])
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
