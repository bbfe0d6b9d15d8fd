"""Each baseline beside a plain NumPy version, which loops where ours is vectorised."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special, stats

import pdg_jax
from pdg_jax import methods
from pdg_jax.methods.baselines.contrastive import shuffle_within_classes
from pdg_jax.methods.baselines.dominant_features import among_largest
from pdg_jax.methods.baselines.risk_spread import smoothed_quantile
from pdg_jax.methods.mixing import draw_ring
from tests.support import Case, tiny_backbone

PROMPT_METHODS = [name for name, kind in methods.METHODS.items() if kind.has_domain_prompts]


def losses(logits, labels):
    return -special.log_softmax(logits, axis=1)[np.arange(len(labels)), labels]


def risks(case):
    return losses(case.head(case.features), case.labels).reshape(3, 4).mean(1)


def layers(case, name):
    return [[case.params[f"{name}.layers.{at}.{part}"] for part in ("kernel", "bias")] for at in range(3)]


def discriminate(case, x):
    for at, (kernel, bias) in enumerate(layers(case, "discriminator")):
        x = (np.maximum(x, 0) if at else x) @ kernel + bias
    return x


def test_erm_weighs_classes_when_asked():
    case = Case(methods.ERM(), class_weights=(1.0, 2.0, 3.0, 4.0))
    assert case.loss() == pytest.approx(
        (losses(case.head(case.features), case.labels) * (case.labels + 1)).mean(), rel=1e-5
    )


@pytest.mark.parametrize("name", ["irm", "selfreg", "sd", "rsc", "mmld"])
def test_each_baseline_that_accepts_a_single_domain_differs_from_erm_on_it(name):
    accepting = {each for each, kind in methods.METHODS.items() if kind.min_domains == 1}
    assert accepting - {"irm", "selfreg", "sd", "rsc", "mmld"} == {"erm", "probe", *PROMPT_METHODS}
    # MMLD's domains are its clusters, however many source domains there are.
    case = Case(methods.METHODS[name](), domains=3 if name == "mmld" else 1)
    assert case.loss() != pytest.approx(losses(case.head(case.features), case.labels).mean(), rel=1e-4)


def test_coral():
    case = Case(methods.CORAL(gamma=2))
    pairs = itertools.combinations(np.split(case.features, 3), 2)
    gaps = [np.mean((a.mean(0) - b.mean(0)) ** 2) + np.mean((np.cov(a.T) - np.cov(b.T)) ** 2) for a, b in pairs]
    assert case.loss() == pytest.approx(risks(case).mean() + 2 * np.mean(gaps), rel=1e-5)


def test_mmd():
    case = Case(methods.MMD(gamma=2))

    def kernel(first, second):
        return np.mean(
            [np.exp(-(10.0 ** np.arange(-3, 4)) * np.sum((a - b) ** 2)).sum() for a in first for b in second]
        )

    pairs = itertools.combinations(np.split(case.features, 3), 2)
    gaps = [kernel(a, a) + kernel(b, b) - 2 * kernel(a, b) for a, b in pairs]
    assert case.loss() == pytest.approx(risks(case).mean() + 2 * np.mean(gaps), rel=1e-5)


def test_groupdro_uses_the_new_weights():
    case = Case(methods.GroupDRO(eta=0.5))
    case.state = {"log_q": jnp.log(jnp.array([0.2, 0.3, 0.5]))}
    weights = np.array([0.2, 0.3, 0.5]) * np.exp(0.5 * risks(case))
    assert case.loss() == pytest.approx(weights @ risks(case) / weights.sum(), rel=1e-5)


def test_irm_switches_its_weight_and_resets_the_optimiser_once():
    case = Case(methods.IRM(penalty=100, switch_step=5))
    logits = case.head(case.features)

    def slope(rows):
        return (
            losses(1.0001 * logits[rows], case.labels[rows]) - losses(0.9999 * logits[rows], case.labels[rows])
        ).mean() / 2e-4

    penalty = np.mean([slope([at, at + 2]) * slope([at + 1, at + 3]) for at in (0, 4, 8)])
    assert case.loss(4) == pytest.approx(risks(case).mean() + penalty, rel=1e-5)
    assert case.loss(5) == pytest.approx(risks(case).mean() + 100 * penalty, rel=1e-4)
    assert [bool(case.method.resets_optimizer(case.task, step)) for step in (4, 5, 6)] == [False, True, False]


def test_fishr_against_per_image_gradients():
    case = Case(methods.Fishr(penalty=3), steps=100)
    case.state = {"variances": jnp.asarray(np.random.default_rng(0).random((3, 4, 17)) / 100)}
    residuals = special.softmax(case.head(case.features), axis=1) - np.eye(4)[case.labels]
    gradients = np.array([np.outer(r, [*z, 1]) for r, z in zip(residuals, case.features, strict=True)])
    running = 0.95 * np.asarray(case.state["variances"]) + 0.05 * gradients.reshape(3, 4, 4, 17).var(1)
    penalty = np.mean((running / 0.05 - running.mean(0) / 0.05) ** 2)
    assert case.loss(29) == pytest.approx(risks(case).mean(), rel=1e-5)
    assert case.loss(30) == pytest.approx(risks(case).mean() + 3 * penalty, rel=1e-5)
    np.testing.assert_allclose(jax.jit(lambda: case.outcome()[1])()["variances"], running, rtol=1e-4)


@pytest.mark.parametrize("conditional", [False, True])
def test_dann_helps_the_discriminator_and_hinders_it_through_the_features(conditional):
    case = Case((methods.CDANN if conditional else methods.DANN)(penalty=0.7, discriminator_width=8))
    weights = 1 / (np.bincount(case.labels)[case.labels] * 4) if conditional else np.full(12, 1 / 12)

    def domain_loss(features, shift=0.0):
        table = case.params["class_table.rows"][case.labels] + shift if conditional else 0
        return weights @ losses(discriminate(case, features + table), case.domains)

    assert case.loss() == pytest.approx(risks(case).mean() + 0.7 * domain_loss(case.features), rel=1e-5)
    # The final norm's bias is added to every feature.
    slope = (domain_loss(case.features + 1e-5) - domain_loss(case.features - 1e-5)) / 2e-5
    gradients = case.gradients("domain_loss")
    assert gradients["backbone.norm.bias"].sum() == pytest.approx(-slope, rel=1e-3)
    if conditional:
        assert gradients["class_table.rows"].sum() == pytest.approx(slope, rel=1e-3)


def test_mmld(monkeypatch):
    monkeypatch.setattr("pdg_jax.models.layers.dropout", lambda x, *_, **__: x)
    case = Case(methods.MMLD(discriminator_width=8), steps=100, steps_per_epoch=10)
    case.state = {"sizes": jnp.array([10.0, 20.0, 70.0])}
    strength, chances = 2 / (1 + np.exp(-10 * 0.2)) - 1, special.softmax(case.head(case.features), axis=1)

    def domain_loss(features):
        return np.average(
            losses(discriminate(case, features), case.domains), weights=np.repeat([1 / 10, 1 / 20, 1 / 70], 4)
        )

    expected = risks(case).mean() + domain_loss(case.features) + strength * special.entr(chances).sum(1).mean()
    assert case.loss(25) == pytest.approx(expected, rel=1e-5)
    slope = (domain_loss(case.features + 1e-5) - domain_loss(case.features - 1e-5)) / 2e-5
    assert case.gradients("domain_loss", 25)["backbone.norm.bias"].sum() == pytest.approx(-strength * slope, rel=1e-3)


def test_a_ring_visits_every_domain():
    for ring in np.asarray(jax.vmap(lambda key: draw_ring(5, key))(jax.random.split(jax.random.key(0), 20))):
        assert set(itertools.accumulate(range(4), lambda at, _, ring=ring: ring[at], initial=0)) == set(range(5))


def test_mixup_pairs_rows_by_position_with_a_share_for_each_pair():
    case = Case(methods.Mixup(alpha=2))
    mixture = case.method.prepare(case.batch, case.task, case.key).extras
    share, partners = np.asarray(mixture.share), 4 * np.asarray(mixture.domains) + np.arange(12) % 4
    assert len(set(share)) == 3
    assert sorted(partners) == list(range(12))
    assert (case.domains[partners] != case.domains).all()
    images = share[:, None, None, None] * (case.images - case.images[partners]) + case.images[partners]
    logits = case.head(np.asarray(jax.jit(lambda: case.bind().backbone(images))()))
    expected = share * losses(logits, case.labels) + (1 - share) * losses(logits, case.labels[partners])
    assert case.loss() == pytest.approx(expected.mean(), rel=1e-5)


def test_mldg_adds_the_gradient_after_a_sign_step():
    case = Case(methods.MLDG(beta=2), lr=0.01)

    @jax.jit
    @jax.grad
    def slope(params, images, labels):
        model = case.bind(params)
        return case.task.cross_entropy(model.head(model.backbone(images)), labels).mean()

    parts, expected = list(zip(np.split(case.images, 3), np.split(case.labels, 3), strict=True)), 0
    for domain, following in enumerate(draw_ring(3, case.key)):
        first = jax.device_get(slope(case.params, *parts[domain]))
        moved = {name: each - 0.01 * first[name] / (np.abs(first[name]) + 1e-8) for name, each in case.params.items()}
        expected += (first["head.kernel"] + 2 * slope(moved, *parts[following])["head.kernel"]) / 3
    np.testing.assert_allclose(case.gradients()["head.kernel"], expected, atol=1e-5)


def test_selfreg():
    case = Case(methods.SelfReg())
    share, first, second = map(np.asarray, case.method.draw(case.batch.labels, case.key))
    z, o, h = case.features, case.head(case.features), case.features
    for at, (kernel, bias) in enumerate(layers(case, "projector")):
        h = h @ kernel + bias
        h = (h - h.mean(0)) / np.sqrt(h.var(0) + 1e-5)
        h = np.maximum(h, 0) if at < 2 else h
    plain = np.mean((o - o[first]) ** 2) + 0.3 * np.mean((z - h[first]) ** 2)
    mixed = np.mean((o - share * o[first] - (1 - share) * o[second]) ** 2)
    mixed += 0.3 * np.mean((z - share * h[first] - (1 - share) * h[second]) ** 2)
    risk = risks(case).mean()
    assert case.loss() == pytest.approx(risk + min(risk, 1) * (share * plain + (1 - share) * mixed), rel=1e-5)
    assert case.method.group("projector.layers.0.kernel") == "frozen"


def test_selfreg_shuffles_within_classes():
    labels = jnp.array([2, 0, 2, 1, 0, 2])
    orders = np.asarray(
        jax.vmap(lambda key: shuffle_within_classes(labels, key))(jax.random.split(jax.random.key(0), 200))
    )
    assert (labels[orders] == labels).all()
    assert (np.sort(orders) == np.arange(6)).all()
    assert len(np.unique(orders, axis=0)) == 12


def test_cad():
    case = Case(methods.CAD(penalty=0.3, temperature=0.1))
    terms = []
    for row in range(12):
        others = np.delete(np.arange(12), row)
        if case.labels[row] in case.labels[others]:
            chances = special.softmax(case.features[others] @ case.features[row] / 0.1)
            terms.append(-np.log(chances[case.domains[others] != case.domains[row]].sum()) * 0.1 / 0.07)
    assert len(terms) == 11
    assert case.loss() == pytest.approx(risks(case).mean() + 0.3 * np.mean(terms), rel=1e-5)


def test_cad_has_finite_gradients_when_no_row_counts():
    case = Case(methods.CAD())
    case.batch = case.batch._replace(domains=jnp.zeros(12, int))
    assert all(np.isfinite(each).all() for each in case.gradients().values())


def test_vrex_switches_its_weight_and_resets_the_optimiser_once():
    case = Case(methods.VREx(penalty=100, switch_step=5))
    mean = risks(case).mean()
    variance = sum((risk - mean) ** 2 for risk in risks(case)) / 3
    assert case.loss(4) == pytest.approx(mean + variance, rel=1e-5)
    assert case.loss(5) == pytest.approx(mean + 100 * variance, rel=1e-4)
    assert [bool(case.method.resets_optimizer(case.task, step)) for step in (4, 5, 6)] == [False, True, False]


def test_sd():
    case = Case(methods.SD(penalty=2))
    assert case.loss() == pytest.approx(risks(case).mean() + 2 * np.mean(case.head(case.features) ** 2), rel=1e-5)


def test_rsc_and_the_gradient_that_it_leaves_the_head():
    case = Case(methods.RSC(feature_share=0.3))
    muted, falls = case.features.copy(), []
    for row, label in enumerate(case.labels):
        slopes = case.params["head.kernel"][:, label]
        muted[row, slopes >= np.percentile(slopes, 70)] = 0
        before, after = (special.softmax(case.head(each[row]))[label] for each in (case.features, muted))
        falls.append(before - after)
    challenged = np.array(falls) >= np.percentile(falls, 200 / 3)
    assert challenged.sum() == 4
    seen = np.where(challenged[:, None], muted, case.features)
    assert case.loss() == pytest.approx(losses(case.head(seen), case.labels).mean(), rel=1e-5)
    residuals = special.softmax(case.head(seen), axis=1) - np.eye(4)[case.labels]
    np.testing.assert_allclose(case.gradients()["head.kernel"], seen.T @ residuals / 12, atol=1e-5)


@pytest.mark.parametrize(("count", "share", "chosen"), [(16, 1 / 3, 6), (96, 1 / 3, 32), (2048, 1 / 3, 683), (5, 0, 1)])
def test_rsc_takes_a_value_that_lies_on_the_percentile(count, share, chosen):
    values = np.random.default_rng(0).permutation(count).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(among_largest, static_argnums=1)(values, share), values >= count - chosen)


def kernel_quantile(values, level):
    density = stats.gaussian_kde(values, 1.06 * len(values) ** -0.2)
    return optimize.brentq(lambda x: density.integrate_box_1d(-np.inf, x) - level, -100, 100)


def test_eqrm_is_erm_for_half_the_run_and_then_a_quantile():
    case = Case(methods.EQRM(), steps=5001)
    assert case.loss(2499) == pytest.approx(risks(case).mean(), rel=1e-5)
    assert case.loss(2500) == pytest.approx(kernel_quantile(risks(case), 0.75), rel=1e-5)


@pytest.mark.parametrize("level", [0.3, 0.99])
def test_eqrms_gradient_is_that_of_the_bisections_ends(level):
    values = np.array([0.9, 0.2, 1.7, 0.4])

    def ends(x):
        return stats.norm.ppf(level, [x.min(), x.max()], 1.06 * x.std(ddof=1) * 4**-0.2)

    quantile, (low, high) = kernel_quantile(values, level), ends(values)
    weights = np.array([high - quantile, quantile - low]) / (high - low)
    expected = [weights @ (ends(values + nudge) - ends(values - nudge)) / 2e-6 for nudge in 1e-6 * np.eye(4)]
    ours = jax.jit(jax.value_and_grad(lambda x: smoothed_quantile(x, level)))
    assert ours(values)[0] == pytest.approx(quantile, rel=1e-5)
    np.testing.assert_allclose(ours(values)[1], expected, atol=1e-4)
    value, gradient = ours(np.full(4, 0.5))
    assert (value, gradient.tolist()) == (pytest.approx(0.5), pytest.approx([0.25] * 4))


def test_eqrm_starts_a_new_adam_at_its_own_rate():
    """A new Adam's first update moves each parameter by its rate."""
    keys = {"classes": 4, "domains": 3, "image_size": 12, "hyperparameters": {"late_lr": 1e-3}, "steps": 4}
    with pytest.raises(pdg_jax.UserError, match="EQRM needs create_model's argument lr"):
        pdg_jax.create_model("eqrm", tiny_backbone(), **keys)
    model = pdg_jax.create_model("eqrm", tiny_backbone(), lr=0.05, **keys)
    step = pdg_jax.make_train_step(model, optax.adam(0.05), trainable=lambda name: name == "head.bias")
    case, state, biases = Case(methods.ERM()), step.init(), []
    for _ in range(3):
        biases.append(np.array(state.params["head.bias"]))
        state, _ = step(state, case.images, case.labels, case.domains)
    np.testing.assert_allclose(abs(biases[1] - biases[0]), 0.05, rtol=1e-3)
    np.testing.assert_allclose(abs(state.params["head.bias"] - biases[2]), 1e-3, rtol=1e-3)
