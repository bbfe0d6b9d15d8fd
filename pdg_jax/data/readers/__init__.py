"""Folders, tables and benchmarks, each read into a manifest."""
