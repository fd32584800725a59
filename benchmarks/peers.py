"""The pixel pass beside the same step of FGBuster and of Commander4, where those are at hand.

FGBUSTER_ALGEBRA names FGBuster's `algebra.py`, and COMMANDER4_LIBRARY a shared library that has
Commander4's `solve_compsep`. COMMANDER4_LIBRARY_AVX2 may name one built for AVX2, for that row.
"""

import ctypes
import os
import runpy

import numpy as np
from harness import Row, configured, fastest
from threadpoolctl import threadpool_limits
from widths import at_each_width, width_name

from dustsep.cluster.team import Team
from dustsep.likelihood.design import unblock
from dustsep.likelihood.pixel_pass import pixel_pass
from dustsep.workflows.components.setup import set_up


def fgbuster(path, response, data, weight):
    """Its inputs are whitened beforehand, which is its fastest form."""
    log_likelihood, root = runpy.run_path(path)["logL"], np.sqrt(weight.T)
    matrices, white = root[:, :, None] * response, root * data.T
    return lambda: log_likelihood(matrices, white), lambda value: (white**2).sum() - 2 * value


def commander4(path, response, data, weight):
    """Its random numbers are zeros, and made beforehand. It finds the amplitudes, and no χ²."""
    solve, amplitudes = (
        ctypes.CDLL(path).solve_compsep,
        np.empty((response.shape[1], data.shape[1])),
    )
    arrays = [
        *map(np.ascontiguousarray, (data, weight**-0.5, response, np.zeros(data.shape[::-1]))),
        amplitudes,
    ]
    return (
        lambda: solve(
            data.shape[1], *response.shape, *(ctypes.c_void_p(each.ctypes.data) for each in arrays)
        ),
        lambda _: (weight * (data - response @ amplitudes) ** 2).sum(),
    )


PEERS = {
    "FGBUSTER_ALGEBRA": ("FGBuster's `algebra.logL`", fgbuster, "20×"),
    "COMMANDER4_LIBRARY": ("Commander4's C++ pixel solver", commander4, "28×"),
}


def against_peers():
    problem = set_up(*configured("dataset.nside=128")).problem
    pixels, fit = problem.pixels, problem.fit({})
    design = problem.exact.design(problem.sky.matrix(fit.vector))
    data = unblock(pixels.blocks, 0) - design.monopole[:, None]
    data -= design.template_response @ pixels.maps[list(design.templates)]

    def ours():
        return pixel_pass(pixels, design, Team(1), masks=(1, 1, 1)).chi2

    for variable, (name, prepare, target) in PEERS.items():
        measured = f"not timed: {variable} is not set"
        if path := os.environ.get(f"{variable}_{width_name()}", os.environ.get(variable)):
            theirs, chi2_of = prepare(path, design.response, data, unblock(pixels.blocks, 1))
            with threadpool_limits(1):
                assert abs(chi2_of(theirs()) / ours() - 1) < 1e-6
                seconds = fastest(5, ours=ours, theirs=theirs)
            each = 1e9 * seconds["theirs"] / data.shape[1]
            measured = (
                f"{seconds['theirs'] / seconds['ours']:.0f}× (it takes {each:,.0f} ns a pixel)"
            )
        yield Row(f"Pixel pass against {name}, nside 128", measured, target)


BENCHMARKS = [at_each_width(against_peers)]
