"""Draw from a posterior and estimate its evidence by nested sampling, with dynesty."""

import math
from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from dustsep.sampling.evidence import Evidence, Proposal, log_sum_exp
from dustsep.settings import Array, Positive, Settings

_GUIDE_WIDTH = 3.0  # in σ


class Dynesty(Settings):
    """These settings control nested sampling.

    `live_points`, `method` and `remaining_evidence` are dynesty's `nlive`, `sample` and `dlogz`.
    `draws` is the number of equally weighted draws to return. With `guided`, sampling starts from a
    `Guide` in place of the prior.
    """

    kind: Literal["dynesty"] = "dynesty"
    live_points: Annotated[int, Field(ge=25, le=100_000)] = 300
    # dynesty's own choice, uniform sampling, stalls on a posterior this narrow.
    method: Literal["rwalk", "rslice", "slice", "unif"] = "rwalk"
    remaining_evidence: Positive = 0.1
    draws: Annotated[int, Field(ge=20, le=1_000_000)] = 2000
    guided: bool = True


class Guide:
    """A guide is a mixture of Cauchy distributions about known maxima, used in place of the prior.

    From a wide prior, the live points settle on a broad, low maximum and lose a narrow, high one.
    Taking the guide as the prior and posterior / guide as the likelihood gives the same evidence.
    This is known as posterior repartitioning.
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
        """Map a point of the unit cube, of shape (dimensions,), to a position under the guide."""
        part = self.maxima.parts[np.searchsorted(self._edges, cube[-1])]
        return part.centre + part.root @ (_GUIDE_WIDTH * np.tan(np.pi * (cube[: self._size] - 0.5)))

    def log_density(self, position: Array) -> float:
        """Return the log of the guide's normalised density, averaged over the symmetries."""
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
    """Return equally weighted posterior draws, of shape (draw, coordinate), and the evidence.

    `from_cube` maps a point of the unit cube, which has `dimensions` axes, onto the prior.
    """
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
