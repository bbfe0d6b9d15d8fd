"""Every way of laying the step on a machine gives the same step, and each option does what it says."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pdg_jax import UserError, forward, methods
from pdg_jax.config import ModelConfig, OptimConfig, RuntimeConfig, Settings, TrainConfig
from pdg_jax.data.loader import DRAWS
from pdg_jax.devices.hardware import accelerator_kernels
from pdg_jax.devices.mesh import Layout
from pdg_jax.inference.predictor import Predictor
from pdg_jax.methods.model import ModelSpec
from pdg_jax.models.architecture import Architecture
from pdg_jax.models.binders import backbone_binder
from pdg_jax.models.classifier import Task
from pdg_jax.models.kernels import Kernels, attend
from pdg_jax.training.run_step import RunStep
from tests.support import TINY, Case, random_weights

KEY = jax.random.key(0)
FAST = OptimConfig(lr=1e-2, head_lr=1e-2)


def started(case, slice_size=0, layout=None, kernels=None, **sections):
    spec = dataclasses.replace(case.spec, kernels=kernels or Kernels())
    settings = Settings(**{"optim": FAST, "runtime": RuntimeConfig(slice_size=slice_size)} | sections)
    step = RunStep(spec, settings, layout or Layout.create(), 12)
    return step, step.initial_state(KEY, case.params)


def gradients(case, **options):
    step, state = started(case, **options)
    found = jax.jit(step.train_step.gradients)(state, case.batch, KEY)[0]
    return np.concatenate([np.ravel(each) for each in found.values()])


@pytest.fixture(scope="module")
def plain():
    case = Case(methods.EPVT(), dropout=0.1)
    return case, gradients(case)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"slice_size": 4}, 1e-5),
        ({"kernels": Kernels(remat=True)}, 1e-5),
        ({"kernels": Kernels(attention="xla")}, 1e-5),
        ({"kernels": Kernels(attention="xla", absorb_affines=True)}, 1e-5),
        ({"kernels": accelerator_kernels(RuntimeConfig(), "xla")}, 5e-2),
        ({"kernels": Kernels(narrow_inputs=True)}, 5e-2),
    ],
    ids=["slices", "remat", "padded attention", "absorbed affines", "bfloat16", "bfloat16 on a CPU"],
)
def test_the_gradient_is_the_same(plain, options, tolerance):
    case, expected = plain
    assert np.linalg.norm(gradients(case, **options) - expected) < tolerance * np.linalg.norm(expected)


def test_a_loss_that_couples_the_batch_is_not_sliced():
    with pytest.raises(UserError, match="couples the images"):
        started(Case(methods.CORAL()), slice_size=4)


def test_absorbing_the_affines_keeps_the_function_with_layer_scale_and_without_biases():
    architecture = dataclasses.replace(TINY, layer_scale=True, qkv_bias=False)
    params, images = random_weights(architecture).params, Case(methods.ERM()).images

    def features(kernels):
        return jax.jit(backbone_binder(architecture, kernels)(params))(images)

    np.testing.assert_allclose(features(Kernels(absorb_affines=True)), features(Kernels()), atol=1e-5)


def test_the_paddings_gradient_is_zero_whatever_the_fused_kernel_leaves_there(monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda query, key, value, **_: query + key + value)
    tokens = jnp.ones((3, 2, 4, 1, 8))
    slopes = jax.grad(lambda qkv: attend(*qkv, 3, Kernels(attention="cudnn")).sum())(tokens)
    np.testing.assert_array_equal(slopes[1:, 0, :, 0, 0], [[1, 1, 1, 0]] * 2)


def test_under_fsdp_the_accelerators_step_exchanges_no_activations(use_devices, monkeypatch):
    monkeypatch.setattr("pdg_jax.devices.mesh.SMALLEST_SHARDED", 1)
    use_devices(8)
    spec = ModelSpec(TINY, methods.DoPrompt(), Task(7, 4, TINY.width), 0, accelerator_kernels(RuntimeConfig(), "xla"))
    step = RunStep(spec, Settings(runtime=RuntimeConfig(slice_size=0)), Layout.create(4), 1000)

    def exchanged(batch):
        text = step.compiled.lower(step.abstract_state, abstract_rows(batch), KEY).compile().as_text()
        found = re.findall(r"= (.*) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\(", text)
        return sorted(re.findall(r"\w+\[[\d,]*\]", " ".join(found)))

    assert exchanged(8 * 11) == exchanged(8 * 13) != []


def abstract_rows(batch):
    rows = {name: jax.ShapeDtypeStruct((batch,), jnp.int32) for name in ("labels", "domains", "examples")}
    images, draws = jax.ShapeDtypeStruct((batch, 12, 12, 3), jnp.uint8), jax.ShapeDtypeStruct((batch, DRAWS), "f")
    return rows | {"images": images, "draws": draws}


def abstract_step(architecture, layout, kernels):
    spec = ModelSpec(architecture, methods.PLDG(), Task(7, 4, architecture.width), 0.1, kernels)
    return RunStep(spec, Settings(), layout, 1000)


def test_fsdp_leaves_each_device_under_a_sixth_of_the_state(use_devices):
    use_devices(8)
    leaves = jax.tree.leaves(abstract_step(Architecture.named("S", 224), Layout.create(8), Kernels()).abstract_state)
    assert (
        sum(np.prod(each.sharding.shard_shape(each.shape)) for each in leaves) < sum(each.size for each in leaves) / 6
    )


@pytest.mark.parametrize(("platform", "attention"), [("cuda", "xla"), ("tpu", "matmul")])
def test_the_accelerator_step_lowers(platform, attention):
    step = abstract_step(TINY, Layout.create(), accelerator_kernels(RuntimeConfig(), attention))
    text = jax.export.export(step.compiled, platforms=[platform])(
        step.abstract_state, abstract_rows(8), KEY
    ).mlir_module()
    assert "xbf16>" in text
    assert "callback" not in text


def test_the_moving_average_is_the_mean_of_the_prompts_not_of_their_factors():
    case = Case(methods.EPVT(adapter=False, mixup=False))
    step, state = started(case, train=TrainConfig(average="moving", average_from=2), optim=OptimConfig(prompt_lr=0.1))
    update, seen = jax.jit(step.update), []
    for _ in range(4):
        state, _ = update(state, case.batch, KEY)
        seen.append(np.einsum("lc,kl,kc->klc", *(state.params[f"prompts.{name}"] for name in ("shared", "u", "v"))))
    np.testing.assert_allclose(state.average["prompts.tokens"], np.mean(seen[1:], axis=0), atol=1e-6)


def test_swads_segment_is_the_mean_since_the_last_evaluation():
    case = Case(methods.ERM())
    step, state = started(case, train=TrainConfig(average="swad", eval_every=3))
    update, seen = jax.jit(step.update), []
    for _ in range(6):
        state, _ = update(state, case.batch, KEY)
        seen.append(state.params["head.bias"])
    np.testing.assert_allclose(state.average["head.bias"], np.mean(seen[3:], axis=0), atol=1e-6)


@pytest.mark.parametrize("tune", ["attention", "lora"])
def test_only_the_attention_projections_and_the_head_change(tune):
    case = Case(methods.ERM())
    step, state = started(case, model=ModelConfig(tune=tune))
    update = jax.jit(step.update)
    state, metrics = update(state, case.batch, KEY)
    assert metrics["loss"] == pytest.approx(case.loss())
    finished = step.finished(update(state, case.batch, KEY)[0])
    changes = {name: finished[name] - first for name, first in case.params.items() if (finished[name] != first).any()}
    assert {name.split(".")[-2] for name in changes} == {"query", "key", "value", "out", "head"}
    rank = np.linalg.matrix_rank(changes["backbone.blocks.0.value.kernel"], tol=1e-5)
    assert rank == 2 if tune == "lora" else rank > 2


def test_miro_starts_at_the_log_variance_and_grows_with_the_squared_drift():
    case = Case(methods.ERM())
    step, state = started(case, train=TrainConfig(miro=0.1))
    terms = jax.jit(lambda state: step.update(state, case.batch, KEY)[1])
    # The patch embedding and two blocks are three layers.
    assert terms(state)["miro"] == pytest.approx(1.5 * np.log(0.1), rel=1e-5)
    assert terms(state)["loss"] == pytest.approx(case.loss() + 0.15 * np.log(0.1), rel=1e-5)
    name = "backbone.blocks.1.down.bias"
    moved = state.replace(params=state.params | {name: state.params[name] + 0.5})
    assert terms(moved)["miro"] == pytest.approx(1.5 * np.log(0.1) + 0.5 * 0.25 / 0.1, rel=1e-4)


def test_with_miro_a_method_that_replaces_the_images_gets_their_features():
    class Mirrored(methods.ERM):
        def loss(self, model, state, batch, step, key):
            features, _ = forward(model, batch._replace(images=batch.images[:, :, ::-1]))
            return features.sum(), state, {"mirrored": features, "plain": forward(model, batch)[0]}

    case = Case(Mirrored())
    step, state = started(case, train=TrainConfig(miro=0.1))
    found = jax.jit(step.update)(state, case.batch, KEY)[1]
    np.testing.assert_allclose(found["plain"], case.features, atol=1e-5)
    np.testing.assert_allclose(found["mirrored"], jax.jit(case.bind().backbone)(case.images[:, :, ::-1]), atol=1e-5)


def test_test_time_flips_average_the_logits():
    case, images = Case(methods.ERM()), np.random.default_rng(0).integers(256, size=(3, 12, 12, 3), dtype=np.uint8)
    plain, flipping = (Predictor(TINY, None, tuple("abcd"), (), flips, "none") for flips in ("none", "both"))
    views = [jax.jit(plain)(case.params, np.flip(images, axes)).logits for axes in ((), 1, 2, (1, 2))]
    np.testing.assert_allclose(jax.jit(flipping)(case.params, images).logits, np.mean(views, axis=0), atol=1e-5)
