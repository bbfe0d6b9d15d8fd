import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import special

from pdg_jax.methods import mixing
from pdg_jax.methods.prompts import doprompt as prompt
from pdg_jax.methods.prompts.doprompt import DoPrompt
from pdg_jax.methods.prompts.epvt import EPVT
from pdg_jax.methods.prompts.fastprompt import FastPrompt
from pdg_jax.models.layers import dropout
from pdg_jax.models.prompts import PromptGenerator, weight_loss
from tests.support import Case


def reached(gradients):
    return {name.split(".")[0] for name, each in gradients.items() if np.abs(each).max() > 0}


def cross_entropy(logits, labels):
    return -special.log_softmax(logits, axis=1)[np.arange(len(labels)), labels]


def encode(case, images, prompts):
    backbone = case.bind().backbone
    return np.asarray(jax.jit(lambda: backbone.encode(backbone.embed(images), prompts))(), np.float64)


def adapter_weights(case):
    first, second = ([case.params[f"adapter.layers.{at}.{part}"] for part in ("kernel", "bias")] for at in (0, 1))
    scores = np.maximum(case.features @ first[0] + first[1], 0) @ second[0] + second[1]
    return special.softmax(scores.reshape(12, 3, -1), axis=1)


@pytest.mark.parametrize(
    ("term", "modules", "prompts"),
    [
        ("prompt_loss", {"backbone", "head", "prompts"}, [False, True, False]),
        ("adapted_loss", {"backbone", "head", "prompts", "adapter"}, [True, True, True]),
        ("weight_loss", {"adapter"}, [False, False, False]),
    ],
)
def test_where_each_loss_sends_its_gradient(term, modules, prompts):
    case = Case(DoPrompt())
    case.batch = case.batch._replace(domains=jnp.ones(12, int))
    gradients = case.gradients(term)
    assert reached(gradients) == modules
    assert gradients["prompts.tokens"].any((1, 2)).tolist() == prompts


def test_the_adapted_loss_reaches_the_backbone_through_its_last_pass_only():
    case = Case(DoPrompt())
    fixed = np.einsum("bkl,kld->bld", adapter_weights(case), case.params["prompts.tokens"]).astype(np.float32)

    def last_pass(params):
        model = case.bind(params)
        logits = model.head(model.backbone.encode(model.backbone.embed(case.images), fixed))
        return case.task.cross_entropy(logits, case.labels).mean()

    expected, found = jax.jit(jax.grad(last_pass))(case.params), case.gradients("adapted_loss")
    for name in (name for name in found if name.startswith("backbone.")):
        np.testing.assert_allclose(found[name], expected[name], atol=1e-6)


@pytest.mark.parametrize("weights_per", ["token", "prompt"])
def test_the_loss_and_the_prediction_follow_the_formulas(weights_per):
    case = Case(DoPrompt(weight_loss=0.7, weights_per=weights_per))
    prompts, weights = case.params["prompts.tokens"], adapter_weights(case)
    adapted = case.head(encode(case, case.images, (weights[..., None] * prompts).sum(1)))
    own = case.head(encode(case, case.images, prompts[case.domains]))
    chances = np.where(np.eye(3, dtype=bool)[case.domains][..., None], weights, 1 - weights)
    expected = (cross_entropy(own, case.labels) + cross_entropy(adapted, case.labels)).mean()
    assert case.loss() == pytest.approx(expected - 0.7 * np.log(chances).mean(), rel=1e-5)
    prediction = jax.jit(lambda: case.method.predict(case.bind(), case.images))()
    np.testing.assert_allclose(prediction.logits, adapted, atol=1e-5)
    np.testing.assert_allclose(prediction.domain_weights, weights.mean(2), atol=1e-6)


@pytest.mark.parametrize("average", ["logits", "prompts"])
def test_without_an_adapter_the_domains_count_equally(average):
    case = Case(DoPrompt(adapter=False, average=average))
    prompts = case.params["prompts.tokens"]
    shared = prompts if average == "logits" else [prompts.mean(0)]
    expected = np.mean([case.head(encode(case, case.images, each)) for each in shared], axis=0)
    np.testing.assert_allclose(
        jax.jit(lambda: case.method.predict(case.bind(), case.images).logits)(), expected, atol=1e-5
    )


@pytest.mark.parametrize(("domains", "expected"), [(1, 0), (3, 0.6365), (4, 0.5623), (5, 0.5004)])
def test_weight_loss_at_uniform_weights(domains, expected):
    assert weight_loss(jnp.zeros((2, domains, 4)), jnp.zeros(2, int)) == pytest.approx(expected, abs=5e-5)


def test_weight_loss_stays_finite_when_a_wrong_weight_rounds_to_one():
    value, slope = jax.value_and_grad(weight_loss)(jnp.array([[[300.0], [0.0]]]), jnp.array([1]))
    assert value == pytest.approx(300)
    assert np.isfinite(slope).all()


def test_the_order_of_prompt_tokens_does_not_matter():
    case = Case(DoPrompt())
    tokens = case.params["prompts.tokens"][0]
    np.testing.assert_allclose(encode(case, case.images, tokens), encode(case, case.images, tokens[::-1]), atol=1e-5)
    assert np.abs(encode(case, case.images, tokens) - case.features).max() > 0.01


def test_the_generator_multiplies_three_small_factors():
    generator = PromptGenerator(40, 30, 50, 0.02, nnx.Rngs(0))
    expected = np.einsum("lc,kl,kc->klc", generator.shared[...], generator.u[...], generator.v[...])
    np.testing.assert_allclose(generator(), expected, rtol=1e-5)
    assert expected.std() == pytest.approx(8e-6, rel=0.1)


def test_mixed_labels_follow_their_images_and_partners_are_of_another_domain():
    case = Case(EPVT(mixup_alpha=2))
    # Each image and label is its row's number, so a mixture shows what went into it.
    rows = np.arange(12)
    batch = case.batch._replace(images=jnp.ones((12, 12, 12, 3)) * rows[:, None, None, None], labels=jnp.asarray(rows))
    mixtures = jax.vmap(lambda key: case.method.prepare(batch, case.task, key).extras)(jax.random.split(case.key, 200))
    share, partners = np.asarray(mixtures.share), np.asarray(mixtures.labels)
    np.testing.assert_allclose(mixtures.images[..., 0, 0, 0], share * rows + (1 - share) * partners, atol=1e-5)
    assert (share >= 0.5).all()
    assert (case.domains[partners] != case.domains).all()
    assert set(partners[:, 0]) == set(range(4, 12))


def test_a_row_with_no_foreign_partner_stays_unmixed():
    assert mixing.draw_partners(jnp.zeros(5, int), jax.random.key(0)).tolist() == [0, 1, 2, 3, 4]


def test_a_share_of_one_gives_doprompts_loss(monkeypatch):
    monkeypatch.setattr(prompt, "draw_share", lambda alpha, key: jnp.ones(()))
    assert Case(DoPrompt(mixup=True), dropout=0.1).loss() == pytest.approx(
        Case(DoPrompt(), dropout=0.1).loss(), rel=1e-6
    )


@pytest.mark.parametrize("mix_prompts", [False, True])
def test_mixup_keeps_each_images_own_prompt(mix_prompts):
    case = Case(DoPrompt(mixup=True, mixup_alpha=5, adapter=False, mix_prompts=mix_prompts))
    mixture, prompts = case.method.prepare(case.batch, case.task, case.key).extras, case.params["prompts.tokens"]
    share = float(mixture.share[0])
    given = (
        share * prompts[case.domains] + (1 - share) * prompts[mixture.domains] if mix_prompts else prompts[case.domains]
    )
    logits = case.head(encode(case, mixture.images, given))
    expected = share * cross_entropy(logits, case.labels) + (1 - share) * cross_entropy(logits, mixture.labels)
    assert case.loss() == pytest.approx(expected.mean(), rel=1e-5)


def with_gate(case, gate):
    case.params = case.params | {"prompts.gate": np.full(1, gate, np.float32)}
    return case


def test_behind_a_new_gate_the_model_is_erms_and_only_the_gate_opens():
    case = with_gate(Case(DoPrompt(gate=True, weight_loss=0)), 0)
    assert case.method.modules(case.task, nnx.Rngs(0))["prompts"].gate[0] == 0
    assert case.loss() == pytest.approx(cross_entropy(case.head(case.features), case.labels).mean(), rel=1e-5)
    gradients = case.gradients()
    assert reached(gradients) == {"backbone", "head", "prompts"}
    assert not gradients["prompts.tokens"].any()


@pytest.mark.parametrize("adapter", [True, False])
def test_the_gate_blends_the_prompted_prediction_with_the_plain_one(adapter):
    case = with_gate(Case(DoPrompt(gate=True, adapter=adapter)), 0.3)
    first = case.params["prompts.tokens"][0]

    def outputs(method):
        return method.predict(case.bind(), case.images).features, method.features_with(case.bind(), case.images, first)

    gated, ungated = jax.jit(lambda: (outputs(case.method), outputs(DoPrompt(adapter=adapter))))()
    for found, prompted in zip(gated, ungated, strict=True):
        np.testing.assert_allclose(found, 0.7 * case.features + 0.3 * prompted, atol=1e-5)


def test_behind_an_open_gate_the_random_choice_is_unbiased_for_epvts_two_terms():
    keys = {"mixup_alpha": 5, "adapted_loss": 3, "weight_loss": 0}
    case = with_gate(Case(EPVT(gate=True, **keys)), 1)
    batch = case.method.prepare(case.batch, case.task, case.key)

    def loss(method, key):
        return method.loss(case.bind(), {}, batch._replace(keys=jax.random.split(key, 12)), 0, key)[0]

    draws = np.asarray(jax.jit(jax.vmap(lambda key: loss(case.method, key)))(jax.random.split(case.key, 200)))
    whole = jax.jit(lambda: loss(EPVT(**keys), case.key))()
    assert draws.std() > 0
    assert abs(draws.mean() - whole / 4) < 4 * draws.std() / np.sqrt(len(draws))


def test_fastprompts_single_pass_is_unbiased_for_doprompts_loss():
    case = Case(FastPrompt(entry_block=0))

    def loss(key):
        batch = case.batch._replace(keys=jax.random.split(key, 12))
        return case.method.loss(case.bind(), {}, batch, 0, key)[0]

    draws = np.asarray(jax.jit(jax.vmap(loss))(jax.random.split(case.key, 200)))
    assert draws.std() > 0
    assert abs(draws.mean() - Case(DoPrompt()).loss() / 2) < 4 * draws.std() / np.sqrt(len(draws))


def test_a_single_prompt_enters_fastprompt_where_the_adapters_would():
    case = Case(FastPrompt(entry_block=1))
    first = case.params["prompts.tokens"][0]
    # With identical prompts, the adapter's mixture is that prompt.
    model = case.bind(case.params | {"prompts.tokens": np.stack([first] * 3)})
    found = jax.jit(lambda: case.method.features_with(model, case.images, first))()
    np.testing.assert_allclose(found, jax.jit(lambda: case.method.predict(model, case.images).features)(), atol=1e-5)
    assert [each.prompt_entry(12) for each in (FastPrompt(), case.method, DoPrompt())] == [4, 1, 0]


def test_dropout_keeps_the_mean_and_draws_a_new_mask_for_each_pass():
    keys = jax.random.split(jax.random.key(0), 200)
    first, second = (np.asarray(dropout(jnp.ones((200, 100)), 0.1, keys, draw)) for draw in (0, 1))
    assert np.unique(first).tolist() == pytest.approx([0, 1 / 0.9])
    assert (first == 0).mean() == pytest.approx(0.1, abs=0.01)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.01, abs=0.004)
