"""Theorem 2: its formulas, and its terms for a run and a target."""
