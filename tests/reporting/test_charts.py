"""In every kind of chart, with long names and many of them, no label touches another and no legend covers a plot."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.figure import Figure
from matplotlib.text import Text

from pdg_jax.config import Settings
from pdg_jax.labels import LabelSpace
from pdg_jax.reporting import single, sweep_sections
from pdg_jax.reporting.analyses import Analysis, tsne_chart
from pdg_jax.reporting.comparison import Comparison
from pdg_jax.reporting.drawing import MOST_SETS, short
from pdg_jax.reporting.page import Chart
from pdg_jax.reporting.performance import NAMED_CLASSES, Performance
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.listing import write_listing
from tests.reporting.made_up import answers, fake, made_up_record


def names(count):
    return [f"WEST WOMEN'S HOSPITAL, DERMOSCOPY ROOM {number}" for number in range(count)]


@pytest.fixture
def check(monkeypatch):
    """Takes the items of a report, and measures every text where it was drawn in the saved picture."""
    drawn, errors, draw, save = {}, [], Text.draw, Figure.savefig

    def noting(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip() and isinstance(renderer, RendererAgg):
            axes = text.figure.axes[0]
            box, legend = text.get_window_extent(renderer), axes.get_legend()
            covers = legend and legend.get_window_extent(renderer).overlaps(axes.bbox)
            inside = all(text.figure.bbox.contains(*corner) for corner in box.corners())
            drawn[text] = (box, "under a legend" if covers else "" if inside else "cut off")

    def saving(figure, *arguments, **options):
        drawn.clear()
        save(figure, *arguments, **options)
        assert drawn or options["format"] != "png"
        errors.extend((text.get_text(), error) for text, (_, error) in drawn.items() if error)
        for (first, (box, _)), (second, (other, _)) in itertools.combinations(drawn.items(), 2):
            if box.x0 < other.x1 and other.x0 < box.x1 and box.y0 < other.y1 and other.y0 < box.y1:
                errors.append((first.get_text(), second.get_text()))

    monkeypatch.setattr(Text, "draw", noting)
    monkeypatch.setattr(Figure, "savefig", saving)

    def charts_among(items):
        found = [item.name for item in items if isinstance(item, Chart)]
        assert errors == []
        return found

    return charts_among


@pytest.mark.parametrize(("classes", "images"), [(NAMED_CLASSES, 16_000), (345, 700)])
def test_the_charts_of_a_runs_predictions(check, classes, images):
    labels, (target,) = np.arange(images) % classes, names(1)
    space = LabelSpace(tuple(names(classes)))
    table = PredictionTable.of_probabilities(answers(labels, 5, classes), space, labels=labels)
    assert check(Performance.of({target: table}, "mean").items()) == ["confusion", "roc", "reliability"]


def test_the_charts_of_a_runs_log(check, tmp_path):
    keys = [f"{name}_loss" for name in "abcdef"] + [f"target/{name}/accuracy" for name in names(40)]
    keys += [f"block_{block}/nmi_class" for block in (1, 5, 8, 12)]
    run = ReportedRun(tmp_path)
    lines = [{"step": 250_000 * at, "prompt_norm": 1 + 1e-6 * at} | dict.fromkeys(keys, 1 / at) for at in range(1, 5)]
    vars(run).update(lines=lines, record=made_up_record(Settings()))
    assert check([*single._curves(run), *single._clusterings(run)]) == ["curves", "nmi"]


@pytest.mark.parametrize("evaluations", [1, 2])
def test_one_score_makes_no_curve(tmp_path, evaluations):
    run = ReportedRun(tmp_path)
    lines = [{"step": at + 1, "loss": 0.5, "validation/accuracy": 1.0} for at in range(evaluations)]
    vars(run).update(lines=lines, record=made_up_record(Settings()))
    (curves,) = single._curves(run)
    assert len(curves.plots) == evaluations


def test_the_charts_of_the_analyses(check):
    rng, domains = np.random.default_rng(0), names(MOST_SETS)
    dataset = SimpleNamespace(strata=np.zeros(4, int), train_rows=np.arange(4 * len(domains)))
    analysis = Analysis(None, dataset, SimpleNamespace(predictor=SimpleNamespace(domains=domains)))
    # Every source has the same weight and distance, so their points coincide.
    weights = np.full((4, len(domains)), 1 / len(domains))
    outputs = {name: SimpleNamespace(features=rng.normal(size=(4, 3)), domain_weights=weights) for name in domains}
    sources = np.repeat(np.arange(len(domains)), 4)
    items = [
        *analysis._distances(dict.fromkeys(domains, np.arange(4)), outputs),
        *analysis._frechet(lambda rows: np.eye(4), sources, {domains[0]: rng.normal(size=(4, 4))}, outputs),
        tsne_chart(rng.normal(size=(48, 2)), {"cluster": sources, "class": np.array(names(8) * 6)}),
    ]
    assert check(items) == ["distances", "frechet", "tsne"]


def test_the_charts_of_a_sweep(check, tmp_path):
    jobs = [
        fake(tmp_path, f"{name} {at}", target, score=at / 10 if at else None, curve=[name, "method.weight_loss", at])
        for name in names(6)
        for at in (0, 0.1, 5)
        for target in names(1)
    ]
    write_listing(tmp_path, "validation", jobs, {})
    sweep = Comparison(tmp_path)
    assert check([*sweep_sections._targets(sweep), *sweep_sections._curves(sweep)]) == ["targets", "curve"]


def test_long_names_that_differ_at_their_ends_still_differ():
    assert len(set(map(short, names(20)))) == 20
    assert short("two\nlines") == "two lines"
