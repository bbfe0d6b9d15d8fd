"""Each heat map is its formula, on every method and backbone."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdg_jax
from pdg_jax.devices.mesh import Layout
from pdg_jax.inference.heat_maps import choose_map, heat_maps
from pdg_jax.inference.predictor import Predictor
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.models.architecture import ResNetArchitecture
from pdg_jax.models.kernels import Kernels
from pdg_jax.models.prompts import adapt
from pdg_jax.scoring.calibration import Calibration
from tests.support import ROOT, TINY, random_params

WITH_REGISTERS = dataclasses.replace(TINY, registers=2)
PIXELS = np.random.default_rng(0).integers(256, size=(3, 12, 12, 3), dtype=np.uint8)
CLASSES = np.array([2, 0, 1])


def random_model(method=None, architecture=WITH_REGISTERS, classes="abc", flips="none", **fields):
    predictor = Predictor(architecture, method, tuple(classes), ("x", "y"), flips, "none", **fields)
    return TrainedModel(predictor, random_params(predictor.spec.shapes), Calibration(), 0, Layout.create())


def plain_pass(backbone, tokens, prompt, entry, nudges):
    """The blocks written out in full. `nudges` are added to each block's attention and to the last one's norm."""
    attentions = []
    for index, block in enumerate(backbone.blocks):
        if index == entry:
            tokens = jnp.concatenate([tokens, prompt])
        count = len(tokens)
        normed = block.norm1(tokens) + (nudges["normed"][:count] if index == backbone.depth - 1 else 0)
        query, key, value = (layer(normed).reshape(count, 2, -1) for layer in (block.query, block.key, block.value))
        weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", query, key) / np.sqrt(query.shape[-1]))
        attentions.append(weights)
        weights = weights + nudges["attention"][index, :, :count, :count]
        tokens = tokens + block.out(jnp.einsum("hqk,khd->qhd", weights, value).reshape(count, -1))
        tokens = tokens + block.down(jax.nn.gelu(block.up(block.norm2(tokens)), approximate=False))
    return backbone.norm(tokens[0]), (normed, attentions)


def by_the_formulas(trained, prompts_of, entry):
    """Both maps of the first image, summed over the passes whose logits are averaged."""
    patches = slice(3, 12)

    @jax.jit
    def gradients(params):
        model = trained.predictor.spec.bind(params)
        tokens = model.backbone.embed(trained.predictor.architecture.from_bytes(PIXELS[:1]))
        prompts = prompts_of(model, tokens)

        def y(nudges, prompt):
            features, seen = plain_pass(model.backbone, tokens[0], prompt, entry, nudges)
            return model.head(features)[CLASSES[0]] / len(prompts), seen

        zeros = {"normed": jnp.zeros((16, 16)), "attention": jnp.zeros((2, 2, 16, 16))}
        return jax.vmap(jax.grad(y, has_aux=True), (None, 0))(zeros, prompts)

    slopes, (normed, attentions) = jax.device_get(gradients(trained.params))
    maps = {"gradcam": 0, "rollout": 0}
    for index in range(len(normed)):
        maps["gradcam"] += np.maximum(normed[index, patches] @ slopes["normed"][index, patches].mean(0), 0)
        rolled = np.eye(16)
        for weights, slope in zip(attentions, slopes["attention"][index], strict=True):
            count = weights.shape[-1]
            relevance = np.maximum(weights[index] * slope[:, :count, :count], 0).mean(0)
            rolled += np.pad(relevance, (0, 16 - count)) @ rolled
        maps["rollout"] += rolled[0, patches]
    return {kind: each.reshape(3, 3) for kind, each in maps.items()}


def adapted(model, tokens):
    return adapt(model.adapter, model.backbone.encode(tokens), model.prompts())[0]


def adapted_after_a_block(model, tokens):
    seen = jax.nn.standardize(model.backbone.advance(tokens, 0, 1)[:, 0], epsilon=1e-6)
    return adapt(model.adapter, seen, model.prompts())[0]


@pytest.mark.parametrize(
    ("method", "prompts_of", "entry", "kinds"),
    [
        ({"name": "doprompt"}, adapted, 0, ["gradcam", "rollout"]),
        ({"name": "fastprompt", "entry_block": 1}, adapted_after_a_block, 1, ["rollout"]),
        ({"name": "doprompt", "adapter": False}, lambda model, _: model.prompts(), 0, ["gradcam"]),
        (
            {"name": "site_prompt", "prompt_width": 16, "entry_block": 1},
            lambda model, _: model.site_prompt(),
            1,
            ["gradcam"],
        ),
    ],
    ids=["two passes", "a late prompt", "no adapter", "a site's prompt"],
)
def test_the_gradient_maps_are_their_formulas(method, prompts_of, entry, kinds):
    trained = random_model(method)
    expected = by_the_formulas(trained, prompts_of, entry)
    for kind in kinds:
        assert expected[kind].max() > 0
        np.testing.assert_allclose(heat_maps(trained, PIXELS, CLASSES, kind)[0], expected[kind], rtol=1e-3, atol=1e-7)


@pytest.fixture(scope="module")
def plain():
    return random_model()


def test_flips_are_undone_whatever_the_kernels_and_devices(plain, use_devices):
    use_devices(2)
    flipping = random_model(flips="both", kernels=Kernels("bfloat16", "xla", remat=True, absorb_affines=True))
    views = [np.flip(heat_maps(plain, np.flip(PIXELS, axes), CLASSES), axes) for axes in ((), 1, 2, (1, 2))]
    assert np.mean(views) > 1e-4
    np.testing.assert_allclose(heat_maps(flipping, PIXELS, CLASSES), np.mean(views, 0), rtol=1e-3, atol=1e-7)


def test_attention_pooling_and_rotary_positions_leave_each_patch_its_place():
    fields = {"class_token": False, "placed_tokens": 0, "learned_positions": False, "pooling": "attention"}
    architecture = dataclasses.replace(WITH_REGISTERS, rotary="dinov3", rotary_base=100.0, **fields)
    trained = random_model({"name": "fastprompt", "entry_block": 1}, architecture)
    # With no queries, attention is even, and positions count for nothing: the map must move as the patches do.
    trained.params.update(
        {name: 0 * each for name, each in trained.params.items() if "blocks" in name and ".query." in name}
    )
    maps = heat_maps(trained, np.stack([PIXELS[0], np.roll(PIXELS[0], 4, 1)]), CLASSES[[0, 0]], "rollout")
    assert np.ptp(maps[0]) > 0.1 * maps[0].max()
    np.testing.assert_allclose(maps[1], np.roll(maps[0], 1, 1), rtol=1e-3)


def test_a_resnets_map_is_its_heads_verdict_on_each_place(caplog):
    trained = random_model(architecture=ResNetArchitecture((1,), (8,), stem_width=8, image_size=12), classes="ab")
    trained.params.update({name: abs(each) + 1 for name, each in trained.params.items() if name.endswith("variance")})
    backbone, kernel = trained.module.backbone, trained.params["head.kernel"]
    verdicts = (
        jax.jit(lambda: backbone.feature_map(backbone.standardise(PIXELS[:1] / 255)))() @ kernel @ np.array([-1, 1]) / 9
    )
    against, towards = heat_maps(trained, PIXELS[[0, 0]], np.arange(2), choose_map(trained, "rollout"))
    np.testing.assert_allclose(towards - against, verdicts[0], atol=1e-6)
    assert "this backbone has none. The heat maps are by Grad-CAM." in caplog.text


def test_occlusion_is_the_fall_in_the_logit(plain):
    masked = PIXELS[:1].copy()
    masked[:, :3, 9:] = (124, 116, 104)
    before, after = plain.run(np.concatenate([PIXELS[:1], masked])).logits[:, CLASSES[0]]
    # One window alone covers a corner.
    assert heat_maps(plain, PIXELS, CLASSES, "occlusion")[0, 0, -1] == pytest.approx(before - after, abs=1e-5)


@dataclasses.dataclass(frozen=True)
class Doubled(pdg_jax.Method):
    turned: bool = False

    def predict(self, model, images):
        features = model.backbone(images.swapaxes(1, 2) if self.turned else images)
        return pdg_jax.Prediction(2 * model.head(features), features)


def test_a_users_predict_gets_gradient_maps_unless_it_moves_the_images(plain, caplog):
    name = f"{__file__}:Doubled"
    own, turned = random_model({"name": name}), random_model({"name": name, "turned": True})
    expected = 2 * heat_maps(plain, PIXELS, CLASSES, "gradcam")
    np.testing.assert_allclose(heat_maps(own, PIXELS, CLASSES, choose_map(own, "gradcam")), expected, atol=1e-6)
    assert not caplog.text
    assert choose_map(turned, "gradcam") == choose_map(turned) == "occlusion"
    assert "does not give the backbone its images as they are. The heat maps are by occlusion." in caplog.text


def test_a_bundle_that_has_only_its_graph_falls_back_to_occlusion(tmp_path, caplog):
    bundle = shutil.copytree(ROOT / "tests/stored/2/bundle", tmp_path / "bundle")
    expected = pdg_jax.load_model(bundle).heat_maps(PIXELS[:1], kind="occlusion")
    about = json.loads((bundle / "bundle.json").read_text())
    about["predictor"]["method"]["name"] = "mine.py:Mine"
    (bundle / "bundle.json").write_text(json.dumps(about))
    np.testing.assert_allclose(pdg_jax.load_model(bundle).heat_maps(PIXELS[:1]), expected, atol=1e-5)
    assert "gives no gradients; its run does. The heat maps are by occlusion." in caplog.text


def test_arrays_for_the_answer_or_for_named_classes(plain):
    maps = plain.heat_maps(PIXELS)
    assert (maps.shape, maps.dtype, plain.heat_maps([]).shape) == ((3, 12, 12), np.float32, (0, 12, 12))
    answers = [plain.classes[each] for each in plain.predict(PIXELS).argmax(1)]
    np.testing.assert_array_equal(plain.heat_maps(PIXELS, for_class=answers), maps)
    # A corner pixel has its cell's value.
    coarse = heat_maps(plain, PIXELS, np.ones(3, int))
    np.testing.assert_allclose(plain.heat_maps(PIXELS, for_class="b")[:, 0, -1], coarse[:, 0, -1])
    for mistake, message in [
        ({"for_class": "d"}, "Unknown class 'd'. Choose from: a, b, c"),
        ({"for_class": ["a"]}, "1 names, for 3 images"),
        ({"kind": "grad-cam"}, "Did you mean gradcam"),
    ]:
        with pytest.raises(pdg_jax.UserError, match=message):
            plain.heat_maps(PIXELS, **mistake)
