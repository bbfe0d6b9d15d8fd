"""`sweep.json`, which lists a sweep's runs and the configs that they were planned from."""

import re
from pathlib import Path
from typing import Any

import msgspec

from pdg_jax.errors import require
from pdg_jax.files.storage import fingerprint, read_versioned, write_json
from pdg_jax.store.records import as_json, convert
from pdg_jax.store.run_folder import LISTING
from pdg_jax.store.upgrade import records as upgrade

KIND, VERSION = "sweep", 2
ADVICE = "Delete it, and repeat the command that made the sweep."

# Each variant's dotted keys, before the grid, the target and the seed are applied.
Configs = dict[str, dict[str, Any]]


class Job(msgspec.Struct, frozen=True):
    """One run. The selection rule chooses among the jobs that share a variant, a target and a seed."""

    variant: str = msgspec.field(name="arm")
    # The held-out domains.
    targets: list[str]
    seed: int
    settings: dict[str, str]
    # For the leave-one-out rule: a source that this run holds out as well.
    also_held_out: str
    # A variant on a curve: its name, its key and this variant's value.
    curve: list[Any] | None

    @property
    def target(self) -> str:
        return ",".join(self.targets)

    @property
    def comparison(self) -> str:
        """The same for the runs that differ only in their method and its keys."""
        shared = {key: value for key, value in self.settings.items() if not key.startswith("method.")}
        return fingerprint([self.targets, self.also_held_out, self.seed, shared])

    @property
    def folder(self) -> str:
        parts = [self.variant, self.target or "all", f"seed{self.seed}"]
        if self.also_held_out:
            parts.append(f"without-{self.also_held_out}")
        plain = [re.sub(r"[^a-z0-9_.=+-]+", "-", part.lower())[-40:] for part in parts]
        if self.settings or plain != parts:
            # A digest tells apart what the plain name cannot.
            plain.append(fingerprint([parts, self.settings])[:8])
        return "--".join(plain).lstrip(".")


class Listing(msgspec.Struct, frozen=True):
    # The selection rule.
    rule: str
    # Every run that any command has planned in the folder.
    jobs: list[Job] = msgspec.field(name="runs")
    configs: Configs


def read_listing(folder: Path) -> Listing:
    listing = convert(read_versioned(folder / LISTING, KIND, VERSION), Listing, folder / LISTING, ADVICE)
    configs = {variant: upgrade.implied_keys(config) | config for variant, config in listing.configs.items()}
    return Listing(listing.rule, listing.jobs, configs)


def write_listing(folder: Path, rule: str, jobs: list[Job], configs: Configs) -> None:
    """Adds to the list, so that a sweep can be widened."""
    if (folder / LISTING).exists():
        before = read_listing(folder)
        require(before.rule == rule, f"{folder} holds a sweep by the rule {before.rule}. Choose another --workdir.")
        jobs, configs = [*before.jobs, *jobs], before.configs | configs
    runs = {job.folder: {"folder": job.folder} | as_json(job) for job in jobs}
    content = {"rule": rule, "runs": list(runs.values()), "configs": configs}
    write_json(folder / LISTING, {"format": KIND, "format_version": VERSION, **content})
