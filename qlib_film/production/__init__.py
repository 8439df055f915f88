"""The daily routine: update the data, refit and promote a model, predict, and monitor."""

DEFAULT_MODEL_NAME = "live"
DEFAULT_MAX_AGE_DAYS = 400
