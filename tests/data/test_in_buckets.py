"""Data in a bucket read as they do on a disk, and their images are fetched once."""

import dataclasses
import os
import shutil

import pandas as pd
import pytest
from PIL import Image

from pdg_jax.config import DataConfig, SourceConfig
from pdg_jax.data.dataset import Collection
from pdg_jax.data.readers.sources import anchored, open_source, read_manifest
from pdg_jax.errors import BucketError, UserError
from pdg_jax.files import buckets
from tests.buckets import upload
from tests.scans import scan

NAMES = [f"{site}/{label}/{index}.png" for site in ("north", "south") for label in ("ill", "well") for index in (0, 1)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PDG_JAX_CACHE", str(tmp_path / "cache"))
    for shade, name in enumerate(NAMES):
        (tmp_path / "data/images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (30 * shade, 0, 0)).save(tmp_path / "data/images" / name)
    return tmp_path / "data"


def write_table(file, prefix):
    file.parent.mkdir(exist_ok=True)
    rows = [(prefix + name, *name.split("/")[:2]) for name in NAMES]
    pd.DataFrame(rows, columns=["path", "domain", "label"]).to_csv(file, index=False)


def load(path, **keys):
    return Collection.load(anchored(DataConfig(path=str(path), **keys)), 12)


def images_fetched(gate):
    return sum(each.startswith("GET") and ".png" in each for each in gate.requests)


def test_a_tree_reads_as_on_a_disk(folder, bucket):
    upload(folder, bucket)
    there = load(f"{bucket}/images")
    assert there.fingerprint == load(folder / "images").fingerprint
    paths = [f"{bucket}/images/{name}" for name in NAMES]
    assert list(there.manifest.rows["path"]) == paths
    assert [each.name for each in open_source(DataConfig(path=f"{bucket}/images")).files()] == paths


@pytest.mark.parametrize(
    ("table", "prefix", "image_folder"),
    [
        ("labels.csv", "images/", ""),
        ("tables/labels.csv", "../images/", ""),
        ("tables/labels.csv", "{url}/images/", ""),
        ("tables/labels.csv", "", "../images"),
        ("tables/labels.csv", "", "{url}/images"),
    ],
)
def test_a_table_finds_its_images(folder, s3, table, prefix, image_folder):
    write_table(folder / table, prefix.format(url=s3))
    upload(folder, s3)
    there = load(f"{s3}/{table}", image_folder=image_folder.format(url=s3))
    assert there.fingerprint == load(folder / "images").fingerprint and not there.manifest.findings


def test_a_local_table_and_sources_may_have_their_images_in_a_bucket(folder, s3):
    upload(folder, s3)
    write_table(folder.parent / "tables/labels.csv", f"{s3}/images/")
    expected = load(folder / "images").fingerprint
    assert load(folder.parent / "tables/labels.csv", image_folder=f"{s3}/images").fingerprint == expected
    north, south = SourceConfig("north", "north"), SourceConfig("south", f"{s3}/images/south")
    assert load(f"{s3}/images", sources=(north, south)).fingerprint == expected
    sources = (dataclasses.replace(north, path=str(folder / "images/north")), south)
    assert load("", sources=sources).fingerprint == expected


def test_dicom_with_no_extension_is_found(folder, s3):
    (folder / "images/north/ill/IM0001").write_bytes(scan([[0, 9], [90, 900]]))
    upload(folder, s3)
    assert load(f"{s3}/images").fingerprint == load(folder / "images").fingerprint
    assert len(read_manifest(DataConfig(path=f"{s3}/images")).rows) == len(NAMES) + 1


def test_images_are_fetched_again_only_when_one_changes(folder, s3, gate):
    upload(folder, s3)
    first = load(f"{s3}/images").fingerprint
    assert load(f"{s3}/images").fingerprint == first and images_fetched(gate) == len(NAMES)
    buckets.upload(folder / "images" / NAMES[0], f"{s3}/images/{NAMES[1]}")
    assert load(f"{s3}/images").fingerprint != first
    buckets.delete(f"{s3}/images/{NAMES[1]}")
    assert len(load(f"{s3}/images").manifest.rows) == len(NAMES) - 1


def test_a_cache_in_a_bucket_serves_another_host_unless_it_is_damaged(folder, s3, gate, monkeypatch, caplog):
    upload(folder, s3)
    monkeypatch.setenv("PDG_JAX_CACHE", f"{s3}/cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(disk := folder.parent / "disk"))
    first = load(f"{s3}/images").fingerprint
    shutil.rmtree(disk)
    assert load(f"{s3}/images").fingerprint == first and images_fetched(gate) == len(NAMES)

    shutil.rmtree(disk)
    shard = next(name for name in buckets.objects(f"{s3}/cache") if "array_record" in name)
    buckets.write(f"{s3}/cache/{shard}", b"damaged")
    assert load(f"{s3}/images").fingerprint == first and "are damaged" in caplog.text
    assert buckets.read(f"{s3}/cache/{shard}") != b"damaged"


def test_a_bucket_that_is_down_does_not_make_images_unreadable(folder, s3, gate, monkeypatch):
    upload(folder, s3)
    monkeypatch.setenv(buckets.PATIENCE, "0")
    gate.fails = lambda request: NAMES[3] in request
    with pytest.raises(BucketError):
        load(f"{s3}/images", skip_unreadable=True)
    gate.reset()
    assert not load(f"{s3}/images", skip_unreadable=True).unreadable


def test_messages_name_the_url(folder, s3):
    (folder / "images" / NAMES[0]).write_text("no image")
    upload(folder, s3)
    with pytest.raises(UserError, match=f"{s3}/images/{NAMES[0]} "):
        load(f"{s3}/images")
    with pytest.raises(UserError, match=f"{s3}/imagse does not exist"):
        load(f"{s3}/imagse")


def test_a_table_is_read_on_a_disk_that_keeps_whole_seconds(folder, s3, monkeypatch):
    utime = os.utime
    monkeypatch.setattr(os, "utime", lambda file, ns: utime(file, (ns[0] // 10**9,) * 2))
    write_table(folder / "labels.csv", "images/")
    manifest = read_manifest(DataConfig(path=f"{upload(folder, s3)}/labels.csv"))
    assert len(manifest.rows) == len(NAMES)
    assert str(folder.parent) not in str(manifest.reading)


def test_a_local_table_of_urls_is_told_how_to_follow_them(tmp_path):
    write_table(tmp_path / "labels.csv", "s3://clinic/images/")
    with pytest.raises(UserError, match=r"add --config\.data\.image_folder=s3://clinic/images/north/ill"):
        read_manifest(DataConfig(path=str(tmp_path / "labels.csv")))
