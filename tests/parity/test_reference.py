"""Values recorded from the DoPrompt authors' PyTorch code, in float64, on a tiny ViT with random weights.

They are not ours to ship. `PDG_JAX_REFERENCE` names the folder that holds them; without it these tests are skipped.
"""

import json
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pdg_jax import methods
from pdg_jax.config import OptimConfig, Settings
from pdg_jax.devices.mesh import Layout
from pdg_jax.files.storage import read_tensors
from pdg_jax.methods.base import Batch
from pdg_jax.methods.model import ModelSpec
from pdg_jax.models.classifier import Task
from pdg_jax.pretrained.translate import Foreign
from pdg_jax.pretrained.weights import Weights
from pdg_jax.training.run_step import RunStep

FOLDER = Path(os.environ.get("PDG_JAX_REFERENCE", ""))
pytestmark = pytest.mark.skipif("PDG_JAX_REFERENCE" not in os.environ, reason="PDG_JAX_REFERENCE is not set")

METHODS = {
    "erm": methods.ERM(),
    "doprompt": methods.DoPrompt(weight_loss=0.7, prompt_length=2, adapter_width=48),
    "coral": methods.CORAL(gamma=2),
    "mmd": methods.MMD(gamma=2),
    "groupdro": methods.GroupDRO(eta=0.5),
    "irm": methods.IRM(penalty=100),
    "dann": methods.DANN(penalty=0.7, discriminator_width=24),
    "cad": methods.CAD(),
}
OPTIM = OptimConfig(lr=1e-3, weight_decay=0.1, head_lr=5e-3, head_weight_decay=1e-5, prompt_lr=2e-2, adapter_lr=3e-3)


def ours(tensors, architecture):
    """Their tensors under our names. A backbone's may be incomplete."""
    found, backbone = {}, read_tensors(FOLDER / "backbone.safetensors")
    given = {name.removeprefix("backbone."): each for name, each in tensors.items()}
    # Translating a mask shows which of our tensors they have.
    values, mask = (
        Foreign.recognise({name: fill(name, each) for name, each in backbone.items()}).parameters(architecture)
        for fill in (lambda name, each: given.get(name, each), lambda name, each: np.full_like(each, name in given))
    )
    found |= {f"backbone.{name}": each for name, each in values.items() if mask[name].all()}
    for name, each in tensors.items():
        if name.startswith(("head.", "adapter.", "discriminator.")):
            name = re.sub(r"\.(\d)\.", r".layers.\1.", name.replace("hidden", "0").replace("out", "1"))
            found[name.replace("weight", "kernel")] = each.T
    return found | ({"prompts.tokens": tensors["prompts"]} if "prompts" in tensors else {})


@pytest.mark.parametrize("name", METHODS)
def test_losses_gradients_and_updates(name):
    method, case = METHODS[name], json.loads((FOLDER / "cases.json").read_text())[name]
    inputs, expected = (read_tensors(FOLDER / f"{each}.safetensors") for each in ("inputs", "expected"))
    architecture, key = Weights.load(str(FOLDER / "backbone.safetensors"), heads=2).architecture, jax.random.key(0)
    spec = ModelSpec(architecture, method, Task(5, 3, 32))
    step = RunStep(spec, Settings(optim=OPTIM), Layout.create(), 12)
    given = ours(read_tensors(FOLDER / "backbone.safetensors") | inputs, architecture)
    state = step.initial_state(key, {each: given[each] for each in spec.shapes})
    predict = jax.jit(lambda params: method.predict(spec.bind(params), inputs["probe_images"]))

    def check(found, key, tolerance):
        np.testing.assert_allclose(found, expected[key], rtol=0, atol=tolerance)

    def batch(at):
        rows = (inputs["images"][at].reshape(12, 16, 16, 3), inputs["labels"][at].ravel(), np.repeat(np.arange(3), 4))
        return Batch(*map(jnp.asarray, rows), jax.random.split(key, 12))

    check(spec.bind(state.params).backbone(inputs["probe_images"]), "features", 1e-5)
    if name in ("erm", "doprompt"):
        check(predict(state.params).logits, f"{name}/logits_before", 1e-5)
    if name == "doprompt":
        scores = spec.bind(state.params).adapter(expected["features"]).reshape(12, 3, 2)
        check(jax.nn.softmax(scores, axis=1), "doprompt/adapter_weights_before", 1e-5)

    theirs = {each.split("/")[2]: value for each, value in expected.items() if each.startswith(f"{name}/grad/")}
    gradients, wanted = jax.jit(step.train_step.gradients)(state, batch(0), key)[0], ours(theirs, architecture)
    assert sum(each.size for each in wanted.values()) == sum(each.size for each in theirs.values()) > 0
    for each, value in wanted.items():
        # Their query, key and value are one tensor.
        whole = [wanted[re.sub(r"\.(query|key|value)\.", f".{part}.", each)] for part in ("query", "key", "value")]
        np.testing.assert_allclose(gradients[each], value, rtol=0, atol=3e-5 * np.abs(whole).max(), err_msg=each)

    update = jax.jit(step.update)
    for at in range(len(case["total_loss"])):
        state, metrics = update(state, batch(at), key)
        for term in (each for each in case if each.endswith("_loss")):
            assert metrics[term.removeprefix("total_")] == pytest.approx(case[term][at], abs=2e-5)
    if len(case["total_loss"]) == 4:
        check(predict(state.params).logits, f"{name}/logits_after", 5e-5)
