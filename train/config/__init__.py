"""Typed settings, presets and search spaces, and classes from a user's file or package."""
