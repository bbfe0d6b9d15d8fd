"""The rival: fastai's `vision_learner` on a timm backbone, with `aug_transforms` and `fine_tune` at their defaults.

It gets our split, preprocessing, flips and settings for the allocator. `plan` finds its rate with `lr_find`, and the
epochs that fill the time; that is not counted in its time. `train` then goes from the files to the predictions.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from fastai.vision import all as vision
from PIL import Image

from pdg_jax.data.images import decoding
from pdg_jax.files.allocator import reuse_freed_memory


def learner(images: pd.DataFrame, job: dict[str, Any]) -> Any:
    def picture(row: pd.Series) -> Any:
        raw = Path(row["file"]).read_bytes()
        compact = raw if job["preprocess"] == "none" else decoding.compact(raw, job["image_size"], job["preprocess"])
        image: Image.Image = decoding.decode(compact)
        return vision.PILImage.create(image.convert("RGB"))

    vision.set_seed(job["seed"])
    if job.get("multilabel"):
        labels, reader = vision.MultiCategoryBlock(vocab=job["classes"]), vision.ColReader("label", label_delim="|")
    else:
        labels, reader = vision.CategoryBlock(job["classes"], sort=False), vision.ColReader("label")
    block = vision.DataBlock(
        blocks=(vision.ImageBlock, labels),
        get_x=picture,
        get_y=reader,
        splitter=vision.ColSplitter("is_valid"),
        item_tfms=vision.Resize(job["image_size"]),
        batch_tfms=vision.aug_transforms(flip_vert=not job.get("multilabel")),
    )
    sources = images[images["role"] != "target"].assign(is_valid=images["role"] == "validation")
    return vision.vision_learner(block.dataloaders(sources), job["backbone"].removeprefix("timm/"), path=job["folder"])


def plan(images: pd.DataFrame, job: dict[str, Any]) -> dict[str, Any]:
    learn = learner(images, job)
    rate = learn.lr_find(show_plot=False).valley

    def seconds(work: Any) -> float:
        began = time.monotonic()
        work()
        return time.monotonic() - began

    # One epoch, timed on a part of the images. `fine_tune` begins with one more, on the head alone.
    part = learner(images.sample(frac=0.2, random_state=0), job)
    part.unfreeze()
    epoch, validation = seconds(lambda: part.fit(1)) / 0.2, seconds(part.validate) / 0.2
    scoring = validation * (images["role"] != "train").sum() / (images["role"] == "validation").sum()
    return {"rate": rate, "epochs": max(round((60 * job["minutes"] - scoring) / epoch) - 1, 1)}


def train(images: pd.DataFrame, job: dict[str, Any]) -> dict[str, Any]:
    learn = learner(images, job)
    learn.fine_tune(job["epochs"], job["rate"])
    scored = images[images["role"] != "train"]
    probabilities = learn.get_preds(dl=learn.dls.test_dl(scored))[0].numpy()
    np.save(Path(job["folder"], "probabilities.npy"), probabilities)
    return {}


if __name__ == "__main__":
    reuse_freed_memory()
    stage, file = sys.argv[1], Path(sys.argv[2])
    given = json.loads(file.read_text())
    table = pd.read_csv(file.with_name("images.csv"), dtype=str, keep_default_na=False)
    file.write_text(json.dumps(given | {"plan": plan, "train": train}[stage](table, given)))
