"""Run identities, fingerprints, caches, task validation and artifacts."""
