"""Judging a site from a model and its card alone: no torch, no source images, no labels."""
