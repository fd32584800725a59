"""Nested sampling, by dynesty."""

import math
from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from dustsep.sampling.evidence import Evidence, Proposal, log_sum_exp
from dustsep.settings import Array, Positive, Settings

_GUIDE_WIDTH = 3.0  # in σ


class Dynesty(Settings):
    kind: Literal["dynesty"] = "dynesty"
    live_points: Annotated[int, Field(ge=25, le=100_000)] = 300
    # dynesty's own choice, uniform sampling, stalls on a posterior this narrow.
    method: Literal["rwalk", "rslice", "slice", "unif"] = "rwalk"
    remaining_evidence: Positive = 0.1
    draws: Annotated[int, Field(ge=20, le=1_000_000)] = 2000
    guided: bool = True


class Guide:
    """Cauchy distributions about known maxima, to start from in place of the prior.

    From a wide prior, the live points settle on a broad, low maximum and lose a narrow, high one.
    Sampling posterior / guide under the guide has the same integral; this is known as posterior
    repartitioning.
    """

    def __init__(self, maxima: Proposal) -> None:
        self.maxima, self._edges = maxima, np.cumsum(maxima.shares)[:-1]
        self._size = len(maxima.parts[0].centre)
        self.dimensions = self._size + (len(maxima.parts) > 1)  # the last one picks the maximum
        self._inverses = np.array(
            [np.linalg.inv(part.root).T / _GUIDE_WIDTH for part in maxima.parts]
        )
        self._centres = np.array([part.centre for part in maxima.parts])[:, None]
        self._peaks = (
            np.log(maxima.shares / len(maxima.symmetries)) + np.linalg.slogdet(self._inverses)[1]
        )

    def from_cube(self, cube: Array) -> Array:
        part = self.maxima.parts[np.searchsorted(self._edges, cube[-1])]
        return part.centre + part.root @ (_GUIDE_WIDTH * np.tan(np.pi * (cube[: self._size] - 0.5)))

    def log_density(self, position: Array) -> float:
        white = (position[self.maxima.symmetries] - self._centres) @ self._inverses
        terms = self._peaks[:, None] - np.log1p(white**2).sum(axis=2)
        return float(log_sum_exp(terms.ravel())) - self._size * math.log(math.pi)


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
