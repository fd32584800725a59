"""Nested sampling, by dynesty."""

from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from dustsep.sampling.evidence import Evidence
from dustsep.settings import Array, Positive, Settings


class Dynesty(Settings):
    kind: Literal["dynesty"] = "dynesty"
    live_points: Annotated[int, Field(ge=25, le=100_000)] = 300
    # dynesty's own choice, uniform sampling, stalls on a posterior this narrow.
    method: Literal["rwalk", "rslice", "slice", "unif"] = "rwalk"
    remaining_evidence: Positive = 0.1
    draws: Annotated[int, Field(ge=20, le=1_000_000)] = 2000


def nested_sample(
    log_likelihood: Callable[[Array], float],
    from_cube: Callable[[Array], Array],
    dimensions: int,
    settings: Dynesty,
    random: np.random.Generator,
) -> tuple[Array, Evidence]:
    """Equally weighted draws and the evidence. `from_cube` maps the unit cube onto the prior."""
    import dynesty

    sampler = dynesty.NestedSampler(
        lambda cube: max(-1e300, log_likelihood(from_cube(cube))),
        lambda cube: cube,
        dimensions,
        nlive=settings.live_points,
        sample=settings.method,
        rstate=random,
    )
    sampler.run_nested(dlogz=settings.remaining_evidence, print_progress=False, save_bounds=False)
    results = sampler.results
    chosen = random.choice(len(results.samples), settings.draws, p=results.importance_weights())
    draws = np.array([from_cube(cube) for cube in results.samples[chosen]])
    return draws, Evidence(float(results.logz[-1]), float(results.logzerr[-1]))
