# Sourced by the other scripts: creates .venv if it is missing, installs the package with the extras in $1, and activates it.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

# Prints the first interpreter that pyqlib has wheels for. PYTHON overrides the search.
find_python() {
    for candidate in "${PYTHON:-python3}" "${PYTHON:-python3.12}" "${PYTHON:-python3.11}"; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "Python 3.11 or 3.12 is required: pyqlib 0.9.7 supports no later version. Install one, or set PYTHON to it." >&2
    return 1
}

if [ ! -x "$root/.venv/bin/python" ]; then
    interpreter="$(find_python)"
    "$interpreter" -m venv "$root/.venv"
fi
export PATH="$root/.venv/bin:$PATH"
echo "Installing into $root/.venv"
# The tested release, unless the environment has a torch of its own.
python -m pip show --quiet torch 2>/dev/null || python -m pip install --quiet torch==2.13.0
python -m pip install --quiet --editable "$root$1"
