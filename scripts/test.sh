#!/usr/bin/env bash
# Set up, then run the linter, the type checker and the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" "[dev]"

cd "$root"
ruff check .
ruff format --check .
lint-imports --no-cache --no-logo
mypy
pytest --numprocesses 2 --dist loadfile "$@"
