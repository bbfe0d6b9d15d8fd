"""Classifying arrays with a trained model: python predict_arrays.py RUN_OR_BUNDLE"""

import sys

import jax
import numpy as np

import pdg_jax

model = pdg_jax.load_model(sys.argv[1])

# RGB bytes of any size. A list of paths, Pillow images or files' bytes serves as well.
images = np.random.default_rng(0).integers(256, size=(3, 120, 160, 3), dtype=np.uint8)

for probabilities in model.predict(images):
    print(f"{model.classes[probabilities.argmax()]}: {probabilities.max():.2f}")
print("Features:", model.features(images).shape)

# The Flax module takes floats, so JAX can tell how the first class's logit depends on each pixel.
slopes = jax.jit(jax.grad(lambda pixels: model.module(pixels)[:, 0].sum()))(model.pixels(images))
print("Gradient:", slopes.shape)
