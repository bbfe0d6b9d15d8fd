"""Moved to `inherited`."""

from pdg_jax.data.readers.inherited import read_partly_labelled

__all__ = ["read_partly_labelled"]
