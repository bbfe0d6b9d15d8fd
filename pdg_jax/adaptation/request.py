"""What the user asks of `adapt`, and the checks that can be made before any image is read."""

from collections.abc import Mapping
from dataclasses import dataclass

from pdg_jax.adaptation.fitting import require_enough_labels
from pdg_jax.adaptation.prevalence import SAME, parse_prevalence
from pdg_jax.adaptation.site_prompt import require_promptable
from pdg_jax.data.manifest import Manifest
from pdg_jax.errors import listing, require
from pdg_jax.inference.trained import TrainedModel


@dataclass(frozen=True)
class Request:
    """The arguments of `adapt` that have these names."""

    sensitivity: float | None
    coverage: float
    to_label: int
    site_prompt: bool
    prevalence: str | Mapping[str, float] | None
    recentre: bool

    def __post_init__(self) -> None:
        for flag, share in (("--sensitivity", self.sensitivity), ("--coverage", self.coverage)):
            require(share is None or 0 < share < 1, f"{flag} takes a fraction between 0 and 1, as in 0.9, not {share}.")
        require(self.to_label >= 0, f"--to-label takes a number of images, not {self.to_label}.")
        require(
            self.prevalence or not self.recentre,
            "--recentre does harm unless the prevalence is known. Add --prevalence.",
        )

    def check(self, trained: TrainedModel, manifest: Manifest, positive: tuple[int, ...]) -> None:
        rows = manifest.rows[(manifest.rows["label"] != "") & (manifest.rows["split"] != "test")]
        if self.sensitivity:
            require(
                positive,
                "--sensitivity applies to the positive classes, and none was named. Add --config.data.positive=CLASS, "
                f"with one or more of {listing(trained.classes)}.",
            )
            require(len(rows), "--sensitivity needs labelled images. Without that flag, adapt draws some to label.")
        if self.prevalence:
            changes = parse_prevalence(self.prevalence, trained.classes) is not None or self.recentre
            require(changes, f"--prevalence {SAME} changes nothing without --recentre.")
            require(rows.empty, "--prevalence is for a site with no labels. A refit learns it from them.")
        if self.site_prompt:
            require_promptable(trained, len(rows))
        if len(rows):
            groups = rows["group"][rows["group"] != ""].nunique() + int((rows["group"] == "").sum())
            require_enough_labels(rows["label"].to_numpy(), groups)
