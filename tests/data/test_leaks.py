import dataclasses
import io
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pdg_jax.config import DataConfig, SourceConfig
from pdg_jax.data.checks import dataset_findings
from pdg_jax.data.dataset import Collection
from pdg_jax.data.findings import notes_of, settle
from pdg_jax.data.readers.sources import open_source
from pdg_jax.data.splits import Split, joined
from pdg_jax.errors import UserError
from pdg_jax.store.seen import Seen

SITES = ("east", "north", "west")
KINDS = ("table", "tree", "parquet", "sources")


def checked_dataset(config, seed, image_size):
    dataset = Collection.unchecked(open_source(config).manifest(), config, image_size).split(config, seed)
    settle(dataset_findings(dataset))
    return dataset


def encoded(picture, form=0, turn=0):
    """Form 0 is the original. The others are near copies of it. Turns 1 to 7 mirror or rotate it."""
    coarse = np.random.default_rng(picture).integers(256, size=(12, 12, 3), dtype=np.uint8)
    image, buffer = Image.fromarray(coarse).resize((96, 96), Image.Resampling.BICUBIC), io.BytesIO()
    image = image.transpose(Image.Transpose(turn - 1)) if turn else image
    image.resize((96 - 8 * form,) * 2).save(buffer, *(["JPEG"] if form else ["PNG"]), quality=90)
    return buffer.getvalue()


def drawn_truth(seed, supplied, count=90):
    """Patients who mostly keep to a site, with a few pictures saved again anywhere, and a split that ignores both."""
    rng = np.random.default_rng(seed)
    patients = rng.integers(count * 2 // 3, size=count)
    sites = np.where(rng.random(count) < 0.1, rng.integers(3, size=count), patients % 3)
    pictures = np.where(rng.random(count) < 0.1, rng.integers(count, size=count), np.arange(count))
    forms = np.where(pictures == np.arange(count), 0, rng.integers(3, size=count))
    return pd.DataFrame(
        {
            "name": [f"image{row}.png" for row in range(count)],
            "patient": [f"patient{7000 + each}" for each in patients],
            "picture": pictures + 1000 * seed,
            "form": forms,
            "domain": np.array(SITES)[sites],
            "label": np.array(["no", "yes"])[patients // 3 % 2],
            "split": rng.choice(["train", "val", "test"], count, p=[0.4, 0.3, 0.3]) if supplied else "",
            "turn": np.where((pictures != np.arange(count)) & (rng.random(count) < 0.5), rng.integers(1, 8, count), 0),
        }
    )


def laid_out(truth, kind, root):
    root.mkdir()
    images = [encoded(*each) for each in zip(truth["picture"], truth["form"], truth["turn"], strict=True)]
    columns = {"name": "path", "label": "label", "domain": "domain", "patient": "Patient ID"}
    columns |= {"split": "subset"} if truth["split"].any() else {}
    table = truth[list(columns)].rename(columns=columns)
    if kind == "parquet":
        pq.write_table(pa.Table.from_pandas(table.assign(image=images), preserve_index=False), root / "data.parquet")
        return DataConfig(path=str(root / "data.parquet"))
    for row, image in zip(truth.itertuples(), images, strict=True):
        folder = root / row.domain / row.split / row.label / row.patient if kind == "tree" else root
        folder.mkdir(parents=True, exist_ok=True)
        (folder / row.name).write_bytes(image)
    if kind == "tree":
        return DataConfig(path=str(root))
    if kind == "table":
        table.to_csv(root / "labels.csv", index=False)
        return DataConfig(path=str(root / "labels.csv"))
    for site, rows in table.groupby("domain"):
        rows.drop(columns="domain").to_csv(root / f"{site}.csv", index=False)
    return DataConfig(path=str(root), sources=tuple(SourceConfig(site, f"{site}.csv") for site in SITES))


def names_by_side(dataset):
    names, parts = dataset.manifest.rows["path"].str.extract(r"(image\d+\.png)", expand=False), dataset.parts
    return [names[joined(each)].tolist() for each in (parts.train, parts.validation, parts.targets)]


def assert_apart(truth, sides):
    for column in ("patient", "picture"):
        values = [set(truth[column][truth["name"].isin(side)]) for side in sides]
        assert sum(map(len, values)) == len(set.union(*values)), column


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("seed", "supplied", "draw"), [(0, False, "auto"), (1, True, "auto"), (2, False, "domainbed")])
def test_no_patient_or_picture_is_on_two_sides_in_any_order_of_the_rows(tmp_path, kind, seed, supplied, draw):
    seed += 3 * KINDS.index(kind)
    truth, found = drawn_truth(seed, supplied), []
    for name, rows in (("first", truth), ("shuffled", truth.sample(frac=1, random_state=seed))):
        config = dataclasses.replace(laid_out(rows, kind, tmp_path / name), target="west", split=draw)
        dataset = checked_dataset(config, seed, 8)
        train, *scored = sides = names_by_side(dataset)
        assert all(sides)
        assert_apart(truth, sides)
        assert sum(map(len, sides)) + dataset.parts.leaks_removed == len(truth)
        assert dataset.parts.leaks_removed and not dataset.parts.leaks_kept
        assert any("left out of its scores" in note for note in notes_of(dataset_findings(dataset)))
        found.append((dataset.fingerprint, dataset.prepared.digests[dataset.train_rows].tolist(), *map(set, scored)))
        assert not supplied or set(train) <= set(truth["name"][truth["split"] == "train"])
    assert draw == "domainbed" or found[0] == found[1]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("bundled", [False, True])
def test_what_an_earlier_model_saw_is_not_scored_as_new(tmp_path, seed, bundled):
    truth = drawn_truth(seed, supplied=False, count=120)
    first = checked_dataset(laid_out(truth[:40], "table", tmp_path / "first"), seed, 8)
    seen = Seen.of(first).without_groups() if bundled else Seen.of(first)
    # The later data have some of the same pictures, all saved again, and new images of some of the same patients.
    later = truth[25:].assign(form=2)
    config = dataclasses.replace(laid_out(later, "table", tmp_path / "later"), target="west", group_scope="all")
    collection = Collection.load(config, 8)
    train, validation, target = names_by_side(collection.split(config, seed + 1, seen.recognise(collection.keys).sides))
    trained, validated, _ = names_by_side(first)
    assert validation and target
    known = truth.assign(patient=truth["name"]) if bundled else truth
    assert_apart(known, [trained + train, validation])
    assert_apart(known, [trained + train + validated + validation, target])


def test_a_mirrored_copy_may_have_another_label(tmp_path):
    truth = drawn_truth(0, supplied=False).assign(picture=range(90), form=0, turn=0)
    for turn, expected in ((1, False), (0, True)):
        copy = truth[:1].assign(name="image90.png", label="other", form=1, turn=turn)
        config = laid_out(pd.concat([truth, copy]), "table", tmp_path / str(turn))
        dataset = Collection.load(config, 8).split(config, 0)
        assert dataset.copies.sets[0] == dataset.copies.sets[90]
        assert ("copies_across_labels" in [each.kind for each in dataset_findings(dataset)]) == expected


def test_a_stored_split_is_the_same_after_the_table_is_sorted(tmp_path):
    truth = drawn_truth(0, supplied=True)
    first = checked_dataset(laid_out(truth, "table", tmp_path / "first"), 0, 8)
    again = Collection.load(laid_out(truth.sort_values("patient"), "table", tmp_path / "sorted"), 8)
    restored = again.with_split(Split.from_json(first.parts.to_json(first.order), again.manifest, again.order))
    assert list(map(set, names_by_side(restored))) == list(map(set, names_by_side(first)))
    assert list(restored.parts.targets) == ["east:test", "north:test", "west:test"]


def numbered_at_each_site():
    truth = drawn_truth(0, supplied=False).assign(picture=range(90), form=0)
    return truth.assign(patient="p" + (truth.groupby("domain").cumcount() // 2).astype(str))


def test_ids_that_each_site_counts_from_one_are_a_question_only_if_a_site_is_scored(tmp_path):
    config = laid_out(numbered_at_each_site(), "table", tmp_path / "data")
    assert checked_dataset(config, 0, 8).parts.validation
    with pytest.raises(UserError, match=r"^Most of the group ids in west also occur.*data\.group_scope=domain"):
        checked_dataset(dataclasses.replace(config, target="west"), 0, 8)
    assert not checked_dataset(
        dataclasses.replace(config, target="west", group_scope="domain"), 0, 8
    ).parts.leaks_removed


def test_sources_that_each_count_from_one_keep_their_own_patients(tmp_path):
    config = dataclasses.replace(laid_out(numbered_at_each_site(), "sources", tmp_path / "data"), target="west")
    assert not checked_dataset(config, 0, 8).parts.leaks_removed


def test_a_new_site_with_the_ids_of_known_patients_is_a_question(tmp_path):
    truth = numbered_at_each_site()
    seen = Seen.of(checked_dataset(laid_out(truth[truth["domain"] != "west"], "table", tmp_path / "old"), 0, 8))
    config = laid_out(truth[truth["domain"] == "west"][:10], "table", tmp_path / "new")
    found = {
        scope: seen.reasons(Collection.load(dataclasses.replace(config, group_scope=scope), 8).keys)
        for scope in ("auto", "all", "domain")
    }
    assert [len(each.questions) for each in found.values()] == [1, 0, 0]
    assert all("patient" in reason for reason in found["all"].reasons)
    assert not any(found["domain"].reasons)


def test_one_refusal_lists_every_open_question(tmp_path):
    config = laid_out(drawn_truth(0, supplied=False)[:30].assign(patient="", domain="north"), "tree", tmp_path / "data")
    shutil.copytree(tmp_path / "data/north", tmp_path / "data/west")
    (tmp_path / "data/north/no/cut.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"(?s)these 2 questions.*skip_unreadable.*None is left to score"):
        checked_dataset(dataclasses.replace(config, target="west"), 0, 8)


def test_only_a_named_benchmark_keeps_its_leak_and_says_so(tmp_path):
    config = dataclasses.replace(laid_out(drawn_truth(1, supplied=True), "table", tmp_path / "data"), target="west")
    collection = Collection.load(config, 8)
    parts = collection.split(dataclasses.replace(config, benchmark="melanoma"), 0).parts
    assert (parts.leaks_removed, parts.leaks_kept) == (0, collection.split(config, 0).parts.leaks_removed)
    assert all("published split is kept" in note for note in notes_of(parts.findings))


def test_ids_that_differ_by_a_leading_zero_stay_on_one_side(tmp_path):
    truth = drawn_truth(0, supplied=False)
    padded = truth["patient"].where(truth.index % 2 == 0, truth["patient"].str.replace("patient", "patient00"))
    assert_apart(
        truth, names_by_side(checked_dataset(laid_out(truth.assign(patient=padded), "table", tmp_path / "t"), 0, 8))
    )


@pytest.mark.parametrize(("then", "now"), [("{:05}", "{}"), ("{}", "{:05}")])
def test_an_earlier_models_patients_are_recognised_with_or_without_leading_zeros(tmp_path, then, now):
    truth = drawn_truth(0, supplied=False, count=120).assign(picture=range(120))
    numbers = pd.Series(np.arange(60) // 2)
    first, later = (
        laid_out(part.reset_index(drop=True).assign(patient=numbers.map(form.format)), "table", tmp_path / name)
        for name, part, form in (("first", truth[:60], then), ("later", truth[60:], now))
    )
    keys = Collection.load(dataclasses.replace(later, group_scope="all"), 8).keys
    assert all("patient" in reason for reason in Seen.of(checked_dataset(first, 0, 8)).recognise(keys).reasons)


def test_a_run_that_continues_a_bundle_says_that_it_lacks_the_bundles_patients(tmp_path):
    dataset = checked_dataset(laid_out(drawn_truth(0, supplied=False), "table", tmp_path / "data"), 0, 8)
    seen, groups = Seen.of(dataset), dataset.manifest.rows["group"]
    assert Seen.of(dataset, [seen]).blind_spots(groups) == []
    for continued in (
        Seen.of(dataset, [seen.without_groups()]),
        seen.without_groups().with_images("site", dataset.keys),
    ):
        assert [each.kind for each in continued.blind_spots(groups)] == ["earlier_patients_unknown"]
