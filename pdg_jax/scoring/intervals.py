"""The names that reporting/ and commands/rank.py still import from here."""

from pdg_jax.scoring.bootstrap import Resampled, clopper_pearson, interval_of_mean, interval_of_score

__all__ = ["Resampled", "clopper_pearson", "interval_of_mean", "interval_of_score"]
