"""Checking a trained model at a new site, and fitting it to that site. docs/new-site.md has the method."""
