"""Defaults that the command line shows, kept apart so that --help imports nothing heavy."""

QLIB_DIRECTORY = "~/.qlib/qlib_data/baostock"
STORE_DIRECTORY = "~/.qlib/baostock_store"
RECORDER_URI = "sqlite:///mlflow.db"
DAILY_BUDGET = 45_000
TIMEOUT_SECONDS = 60.0
FIELD_LAG = 1
