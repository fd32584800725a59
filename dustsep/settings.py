"""The base of every package's settings classes, and the types they share."""

import re
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_NSIDE = 8192

Array = np.ndarray[Any, np.dtype[Any]]


class Settings(BaseModel):
    """Frozen, finite, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def _check_nside(nside: int) -> int:
    if not 1 <= nside <= MAX_NSIDE or nside & (nside - 1):
        raise ValueError(f"must be a power of two, at most {MAX_NSIDE}")
    return nside


def _check_name(name: str) -> str:
    # Names become Zarr paths, file names and override keys.
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
        raise ValueError("a name starts with a letter and has only letters, digits, _ and -")
    return name


def _refuse_truth(value: Any) -> Any:
    if isinstance(value, bool):  # which YAML makes of yes, no, on and off
        raise ValueError("must be a number")
    return value


Count = Annotated[int, Field(gt=0), BeforeValidator(_refuse_truth)]
Nside = Annotated[Count, AfterValidator(_check_nside)]
Name = Annotated[str, AfterValidator(_check_name)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_refuse_truth)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_refuse_truth)]


class Prior(Settings):
    """What is known of a parameter before the fit: a Gaussian, limits, both or neither.

    Without a `mean`, the Gaussian is centred on the parameter's starting value.
    """

    mean: Annotated[float, BeforeValidator(_refuse_truth)] | None = None
    sigma: Positive | None = None
    bounds: tuple[float, float] | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.mean is not None and self.sigma is None:
            raise ValueError("a prior with a `mean` needs a `sigma`")
        if self.bounds and self.bounds[0] >= self.bounds[1]:
            raise ValueError("`bounds` is [low, high], with low below high")
        return self
