"""How a user chooses the component fit's methods, and what counts as a physical result."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dustsep.likelihood.harmonic.settings import Native
from dustsep.settings import Settings

_Draws = Annotated[int, Field(ge=10, le=1_000_000)]


class Physicality(Settings):
    """The hot/cold paper's two priors: mild dust temperatures, and dust maps that are positive."""

    min_T: float = 10.0
    max_T: float = 35.0
    max_negative_fraction: float = 0.01

    @property
    def temperatures(self) -> tuple[float, float]:
        """The lowest and highest temperature of dust, in K."""
        return self.min_T, self.max_T


class ComponentSampler(Native):
    """Three independent choices, of which each `kind` is a preset.

    `scan` is what the grid's points are fitted to, `posterior` is the sampler at the best point,
    and `native` adds the solve with each band's own beam.
    """

    kind: Literal["gibbs", "gibbs_plain", "moments", "joint", "cg"] = "gibbs"
    scan: Literal["pixels", "compressed"] = "pixels"
    posterior: Literal["gibbs", "gibbs_plain", "joint"] = "gibbs"
    native: bool = False

    chains: Annotated[int, Field(ge=1, le=1000)] = 4
    draws: _Draws = 250
    map_draws: Annotated[int, Field(ge=0, le=10_000)] = 2
    scan_draws: Annotated[int, Field(ge=10, le=10_000)] = (
        256  # in each of a grid point's two chains
    )
    recomputed: Annotated[int, Field(ge=1, le=1_000_000)] = 32  # best points, fitted again exactly
    warmup: Annotated[int, Field(ge=0, le=10_000_000)] = 500
    parameters: tuple[str, ...] | None = None  # by default, every parameter of the dust
    bounds: dict[str, tuple[float, float]] = {}
    rms_draws: Annotated[int, Field(ge=2, le=100_000)] = 200  # whose maps' scatter joins the rms

    @model_validator(mode="after")
    def _keys_are_used(self) -> Self:
        needs = {
            "sampler.native=true": (self.native, Native.model_fields),
            "sampler.scan=compressed": (self.scan == "compressed", ["recomputed"]),
            "sampler.posterior=joint": (self.posterior == "joint", ["parameters", "bounds"]),
            "sampler.posterior=joint or gibbs_plain": (self.posterior != "gibbs", ["warmup"]),
        }
        for choice, (is_chosen, keys) in needs.items():
            for key in () if is_chosen else sorted(self.model_fields_set.intersection(keys)):
                raise ValueError(f"`{key}` has no effect without {choice}")
        return self


class GibbsPlain(ComponentSampler):
    """The hot/cold paper's three-step chain."""

    posterior: Literal["gibbs", "gibbs_plain", "joint"] = "gibbs_plain"


class Moments(ComponentSampler):
    """For very large grids: a point costs the same at any nside."""

    scan: Literal["pixels", "compressed"] = "compressed"
    scan_draws: Annotated[int, Field(ge=10, le=10_000)] = 64


class Joint(ComponentSampler):
    """Draws of the spectral parameters, gains and monopoles together."""

    posterior: Literal["gibbs", "gibbs_plain", "joint"] = "joint"
    warmup: Annotated[int, Field(ge=0, le=10_000_000)] = 30


class Cg(ComponentSampler):
    """The best point solved again at native resolution."""

    native: bool = True
