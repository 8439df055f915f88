"""Samples over a panel, and their scaling."""
