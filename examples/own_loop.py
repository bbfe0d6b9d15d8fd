"""DoPrompt in your own loop: python own_loop.py FOLDER [BACKBONE [IMAGE_SIZE [STEPS]]]

FOLDER holds domain/class/image. The step uses every device, so their number must divide the batch.
"""

import sys
from pathlib import Path

import numpy as np
import optax
from PIL import Image

import pdg_jax

# The rate and the weight decay of each part of the model.
RATES = {"backbone": (5e-6, 1e-2), "head": (5e-4, 1e-2), "prompts": (1e-3, 1e-5), "adapter": (1e-4, 1e-5)}


def train(batches, classes, domains, backbone, size):
    model = pdg_jax.create_model("doprompt", backbone, classes=classes, domains=domains, image_size=size)
    optimizer = optax.partition(
        {part: optax.adamw(rate, weight_decay=decay) for part, (rate, decay) in RATES.items()},
        lambda params: {name: name.split(".")[0] for name in params},
    )
    step = pdg_jax.make_train_step(model, optimizer)
    state, losses = step.init(), []
    for images, labels, image_domains in batches:
        state, metrics = step(state, images, labels, image_domains)
        losses.append(metrics["loss"])
    return step.model(state), np.array(losses)


def main(folder, backbone="facebook/dinov2-small", size="112", steps="50"):
    files = sorted(file for file in Path(folder).glob("*/*/*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    images = np.stack([Image.open(file).convert("RGB").resize((int(size), int(size))) for file in files]) / 255
    class_names, labels = np.unique([file.parts[-2] for file in files], return_inverse=True)
    domain_names, domains = np.unique([file.parts[-3] for file in files], return_inverse=True)

    draws = np.random.default_rng(0).integers(len(files), size=(int(steps), 24))
    batches = ((images[rows], labels[rows], domains[rows]) for rows in draws)
    model, losses = train(batches, len(class_names), len(domain_names), backbone, int(size))
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
    print(f"{files[0]} is taken for {class_names[model(images[:1]).argmax()]}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
