"""Checking a trained model at a new site, and fitting it to that site. docs/deployment.md has the method."""
