"""The base class of typed YAML options, which rejects unknown names and invalid values."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from qlib_film.errors import InputError, make_unknown_name_error


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, arbitrary_types_allowed=True)

    @classmethod
    def parse(cls, owner: str, values: dict[str, Any]) -> Self:
        for name in values:
            if name not in cls.model_fields:
                raise make_unknown_name_error(f"{owner} option", name, cls.model_fields)
        try:
            return cls(**values)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            reasons = "; or ".join(dict.fromkeys(e["msg"] for e in error.errors() if e["loc"][0] == name))
            raise InputError(f"{owner} option {name}={values.get(name)!r} is not valid. {reasons}.") from None
