"""The set-up script's choice of interpreter, and the dependency versions that Qlib's own graphs need."""

import shutil
import subprocess
import sys

from tests.helpers import ROOT


def test_the_setup_script_refuses_an_unsupported_python(tmp_path):
    (tmp_path / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/environment.sh", tmp_path / "scripts")
    interpreter = tmp_path / "python3.13"
    source = "import sys\nsys.version_info = (3, 13, 0)\nif sys.argv[1] == '-c':\n    exec(sys.argv[2])"
    interpreter.write_text(f"#!{sys.executable}\n{source}")
    interpreter.chmod(0o755)
    script = f"set -e; PYTHON={interpreter}; python() {{ :; }}; source scripts/environment.sh ''"
    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert result.returncode == 1 and "Python 3.11 or 3.12 is required" in result.stderr


def test_the_qlib_graph_module_imports():
    from qlib.contrib.report.graph import DistplotGraph

    assert callable(DistplotGraph)
