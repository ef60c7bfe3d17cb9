"""Chooses rows, fits and scores methods on them, and measures the outcome."""
