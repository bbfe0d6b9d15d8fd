"""Setting a run up as `train` does, without computing or writing anything, so that `audit` meets the same refusals."""

import dataclasses

import jax
import numpy as np

from pdg_jax.data.dataset import Dataset
from pdg_jax.devices.hardware import choose_kernels, choose_layout
from pdg_jax.discovery.choosing import CLUSTER_COUNTS, candidate_views, check_enough_to_choose, needs_choosing
from pdg_jax.discovery.clusters import check_enough_to_cluster
from pdg_jax.discovery.features import check_depth
from pdg_jax.inference.earlier_model import load_start
from pdg_jax.inference.predictor import Predictor
from pdg_jax.methods.base import Discovery
from pdg_jax.methods.prompts.base import PromptModel
from pdg_jax.pretrained.default import chosen_backbone
from pdg_jax.pretrained.sources import needs_download
from pdg_jax.runs.experiment import Experiment
from pdg_jax.training import plan
from pdg_jax.training.run import build_step


def rehearse(requested: Experiment, dataset: Dataset) -> list[str]:
    """Raises the `UserError` that `train` would raise before its first step on this machine.

    Returns sentences on what could not be checked, since nothing is downloaded and no cluster is joined.
    """
    requested = requested.with_backbone(chosen_backbone(requested.settings.model.pretrained))
    runtime, model, unchecked = requested.settings.runtime, requested.settings.model, []
    if runtime.distributed or runtime.processes > 1:
        unchecked.append("The devices of the other processes were not checked.")
        layout = choose_layout(dataclasses.replace(runtime, fsdp=1), jax.local_devices()[:1])
    else:
        layout = choose_layout(runtime)
    at_hand = not (model.pretrained and needs_download(model.pretrained))
    architecture = load_start(model).weights.architecture if at_hand else None
    experiment = plan.resolve(requested, dataset, layout, architecture)
    discovery = experiment.method.discovery
    if discovery:
        _check_images(discovery, dataset)
    if architecture is None:
        return [*unchecked, f"{model.pretrained} is not downloaded yet, so the settings were not checked against it."]

    kernels, domains = choose_kernels(runtime, layout, architecture), dataset.sources
    if discovery:
        views = candidate_views(discovery, architecture.depth)
        check_depth(views, architecture)
        # Any of the choices that are open serves.
        (block, statistic), clusters = views[0], max(discovery.clusters, CLUSTER_COUNTS[0])
        chosen = dataclasses.replace(discovery, clusters=clusters, blocks=(block,), statistic=statistic)
        if isinstance(experiment.method, PromptModel):
            experiment = dataclasses.replace(experiment, method=experiment.method.with_discovery(chosen))
        domains = tuple(f"cluster_{index}" for index in range(clusters))
    predictor = Predictor.create(experiment, architecture, dataset.manifest.classes, domains)
    build_step(experiment, dataclasses.replace(predictor, kernels=kernels), dataset, layout)
    return unchecked


def _check_images(discovery: Discovery, dataset: Dataset) -> None:
    if needs_choosing(discovery):
        check_enough_to_choose(discovery, len(dataset.train_rows))
    check_enough_to_cluster(discovery.clusters, len(np.unique(dataset.prepared.digests[dataset.train_rows])))
