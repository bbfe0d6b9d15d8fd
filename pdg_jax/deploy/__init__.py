"""Turn a trained run into files that run without this package."""
