"""TOML files that people write, read into validated models."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

import tomli
from pydantic import BaseModel, ConfigDict, ValidationError

from edge.errors import EdgeError, format_validation_error

MAX_TOML_BYTES = 1_000_000


class StrictModel(BaseModel):
    """A frozen model in which an unknown key, NaN or infinity is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


Model = TypeVar("Model", bound=BaseModel)


def read_toml(path: Path, model: type[Model]) -> Model:
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise EdgeError(f"{path}: larger than {MAX_TOML_BYTES:,} bytes")
        fields = tomli.loads(path.read_text(encoding="utf-8-sig"))
        return model.model_validate(fields, context={"directory": path.absolute().parent})
    except OSError as error:
        raise EdgeError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise EdgeError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise EdgeError(f"{path}: not valid TOML: {error}") from error
    except ValidationError as error:
        raise EdgeError(f"{path}: {format_validation_error(error)}") from error
