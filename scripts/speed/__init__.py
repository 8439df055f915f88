"""The benchmark's parts."""
