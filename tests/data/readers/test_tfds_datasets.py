import socket

import pytest
import tensorflow_datasets as tfds

import pdg_jax
from tests.support import picture, tiny_config


@pytest.fixture
def catalogue(tmp_path, monkeypatch):
    def examples():
        for index in range(24):
            image = picture(tmp_path / "image.png", index).read_bytes()
            yield index, {"image": image, "label": index % 2, "domain": "abc"[index % 3]}

    class LocalPictures(tfds.core.dataset_builder.ShardBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=["cat", "dog"])}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features | {"domain": tfds.features.Text()})
            )

        def _shard_iterators_per_split(self, dl_manager):
            return {"train": [examples]}

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("The network was asked."))
    builder = LocalPictures(data_dir=tmp_path / "tfds", file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))


def test_a_tfds_data_set_trains_with_no_network(catalogue, tmp_path):
    config = tiny_config("erm", {"data.path": "tfds:local_pictures", "data.target": "c", "train.steps": 2})
    assert pdg_jax.train(config, tmp_path / "run")["targets"]["c"]["n"] == 8
    assert ",c,cat," in (tmp_path / "run/predictions.csv").read_text()
    with pytest.raises(pdg_jax.UserError, match="neither in the TFDS catalogue nor prepared"):
        pdg_jax.train(tiny_config("erm", {"data.path": "tfds:local_pictorials"}), tmp_path / "other")
