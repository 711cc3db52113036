"""The base of everything that a model file stores as JSON."""

from typing import Self

from pydantic import BaseModel, ConfigDict


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def changed(self, **changes: object) -> Self:
        """Unlike `model_copy`, this leaves cached properties behind."""
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | changes)
