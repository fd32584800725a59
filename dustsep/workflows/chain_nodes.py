"""Build the variables that the result holds for any set of Markov chains."""

import numpy as np

from dustsep.results.store import Variable
from dustsep.sampling.diagnostics import Diagnostics
from dustsep.settings import Array


def chain_checks(checks: Diagnostics) -> dict[str, Variable]:
    """Return the variables that say whether the chains have converged.

    They are the verdict, the largest R̂ and the smallest effective sample size of any parameter,
    and the number of divergent trajectories.
    """
    return {
        "converged": Variable((), checks.converged),
        "r_hat": Variable((), checks.r_hat.max(), "1", "the worst of any parameter"),
        "effective_draws": Variable(
            (), checks.effective_draws.min(), "1", "the fewest of any parameter"
        ),
        "divergences": Variable((), checks.divergences),
    }


def chain_counters(draws: Array) -> dict[str, Variable]:
    """Return the coordinates `chain` and `draw`, from 0, for draws of shape (chain, draw, ...)."""
    return {
        name: Variable((name,), np.arange(size))
        for name, size in zip(("chain", "draw"), draws.shape, strict=False)
    }
