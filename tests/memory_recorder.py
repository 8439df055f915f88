"""A recorder without MLflow, whose database takes seconds to create."""

import re
from pathlib import Path
from types import SimpleNamespace

from qlib.utils.exceptions import LoadObjectError


class MemoryRecorder:
    experiment_id, artifact_uri = "1", "memory"
    client = SimpleNamespace(get_experiment=lambda experiment_id: SimpleNamespace(name="experiment"))

    def __init__(self, artifacts=()):
        self.artifacts, self.metrics, self.tags = dict(artifacts), {}, {}

    def list_artifacts(self, directory=None):
        return [path for path in self.artifacts if path.rpartition("/")[0] == (directory or "")]

    def load_object(self, path):
        if path not in self.artifacts:
            raise LoadObjectError(path)
        return self.artifacts[path]

    def save_objects(self, artifact_path=None, **objects):
        self.artifacts |= {"/".join(filter(None, [artifact_path, name])): value for name, value in objects.items()}

    def log_artifact(self, local_path, artifact_path=None):
        self.save_objects(artifact_path, **{Path(local_path).name: Path(local_path).read_text(encoding="utf-8")})

    def log_metrics(self, **metrics):
        self.metrics |= metrics

    def set_tags(self, **tags):
        self.tags |= tags


def split_sections(page):
    """Return the HTML of each section of a report by title."""
    parts = re.split(r"<h3[^>]*>(.*?)</h3>", page[page.index("<body>") :])
    return dict(zip(parts[1::2], parts[2::2], strict=True))
