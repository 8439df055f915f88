"""Live models, as versions of a registered model in MLflow's registry."""

import re
from dataclasses import dataclass

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from qlib_film.errors import InputError

LIVE_ALIAS = "live"
_PREVIOUS_VERSION_TAG = "qlib_film.previous_version"


@dataclass(frozen=True)
class Promotion:
    """One version of a registered model. `previous_version` was live when this one was promoted."""

    model_name: str
    version: int
    run_id: str
    created_at: pd.Timestamp
    previous_version: int | None

    @classmethod
    def from_model_version(cls, version: ModelVersion) -> "Promotion":
        previous = int(version.tags.get(_PREVIOUS_VERSION_TAG, 0)) or None
        created_at = pd.Timestamp(version.creation_timestamp, unit="ms", tz="UTC")
        return cls(version.name, int(version.version), str(version.run_id), created_at, previous)


def validate_model_name(model_name: str) -> None:
    """The name is also a directory name in the prediction log."""
    if not re.fullmatch(r"\w[\w-]{0,99}", model_name):
        raise InputError(f"Model name {model_name!r} is not valid. Expected 1 to 100 letters, digits, '_' or '-'.")


class ModelRegistry:
    """The alias `live` of each registered model points to the version in use."""

    def __init__(self, client: MlflowClient) -> None:
        self.client = client

    def get_live_promotions(self) -> dict[str, Promotion]:
        """Return the live version of each registered model that has one, by model name."""
        return {
            model.name: self._get_promotion(model.name, model.aliases[LIVE_ALIAS])
            for model in self.client.search_registered_models(max_results=1000)
            if LIVE_ALIAS in model.aliases
        }

    def require_live_promotion(self, model_name: str) -> Promotion:
        promotions = self.get_live_promotions()
        if model_name not in promotions:
            others = f" Registered models: {', '.join(promotions)}." if promotions else ""
            raise InputError(f"No run is promoted as {model_name!r}. Run `qlib-film promote RUN` first.{others}")
        return promotions[model_name]

    def list_promotions(self, model_name: str) -> list[Promotion]:
        """Return every version of `model_name`, oldest first."""
        validate_model_name(model_name)
        versions = self.client.search_model_versions(f"name = '{model_name}'")
        return sorted(map(Promotion.from_model_version, versions), key=lambda promotion: promotion.version)

    def promote_run(self, model_name: str, run_id: str) -> Promotion:
        """Make `run_id` the live version. Promoting the live run again changes nothing."""
        validate_model_name(model_name)
        current = self.get_live_promotions().get(model_name)
        if current and current.run_id == run_id:
            return current
        if not self.client.search_registered_models(f"name = '{model_name}'"):
            self.client.create_registered_model(model_name)
        source = self.client.get_run(run_id).info.artifact_uri
        tags = {_PREVIOUS_VERSION_TAG: current.version} if current else {}
        version = self.client.create_model_version(model_name, source, run_id, tags)
        self.client.set_registered_model_alias(model_name, LIVE_ALIAS, version.version)
        return self._get_promotion(model_name, version.version)

    def roll_back(self, model_name: str) -> Promotion:
        """Restore the version that the live one replaced."""
        current = self.require_live_promotion(model_name)
        if current.previous_version is None:
            raise InputError(f"Version {current.version} of {model_name!r} replaced no other, so it stays live.")
        self.client.set_registered_model_alias(model_name, LIVE_ALIAS, str(current.previous_version))
        return self._get_promotion(model_name, current.previous_version)

    def _get_promotion(self, model_name: str, version: int | str) -> Promotion:
        return Promotion.from_model_version(self.client.get_model_version(model_name, str(version)))
