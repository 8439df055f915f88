"""Workflow variants, searches and comparisons, and the store of their runs."""

DEFAULT_TRIALS, DEFAULT_FOLDS = 20, 3
