"""Classifying an image with a bundle, without JAX: python serve.py BUNDLE IMAGE

It needs only `pip install onnxruntime pillow`.
"""

import argparse
import json
import sys
from pathlib import Path

parser = argparse.ArgumentParser(description="Classifies an image with a bundle.")
parser.add_argument("bundle", type=Path, help="the folder with bundle.json")
parser.add_argument("image", type=Path)
arguments = parser.parse_args()
bundle, image = arguments.bundle, arguments.image
if not (bundle / "bundle.json").is_file():
    parser.error(f"Give the folder with bundle.json: export's OUT, or adapt's OUT/bundle. {bundle} has none.")
if not (bundle / "decide.py").is_file():
    parser.error(f"{bundle} has no decide.py. Export its run again, or adapt again.")
if not image.is_file():
    parser.error(f"{image} is not a file.")

sys.path.insert(0, str(bundle))
from decide import Decider  # noqa: E402 - the bundle's own

decider = Decider()
(answer,) = decider.decide([image])
if answer["error"]:
    parser.error(f"{image} {answer['error']}.")
probabilities = {name: answer.pop(f"p_{name}") for name in decider.about["classes"]}
print(json.dumps({"probabilities": probabilities, **answer}))
