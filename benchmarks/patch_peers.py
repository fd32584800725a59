"""Run by a peer's own Python: fit the patches in a file, and print the seconds and the indices.

The arguments are the peer's name and the file that `patches.py` wrote.
"""

import json
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np

BOUNDS = [(0.5, 3), (10, 40), (-7, -0.5)]  # of the dust's β and T, and the synchrotron's β


def fgbuster(data, rms, ghz, cells):
    import healpy
    from fgbuster import CMB, Dust, Synchrotron, adaptive_comp_sep

    depth = rms * healpy.nside2resol(healpy.npix2nside(data.shape[2]), arcmin=True)
    instrument, components = (
        SimpleNamespace(frequency=ghz, depth_p=depth),
        [CMB(), Dust(353), Synchrotron(30)],
    )
    options = {"method": "TNC", "tol": 1e-18, "options": {"maxfun": 100_000}, "bounds": BOUNDS}
    components[1].defaults, components[2].defaults = [1.54, 20.0], [-3.0]
    return lambda: adaptive_comp_sep(components, instrument, data, list(cells), **options).x


def furax(data, rms, ghz, cells):
    import jax

    jax.config.update("jax_enable_x64", True)
    import jax.numpy as jnp
    from cadre import minimize
    from furax import DiagonalOperator
    from furax.obs import negative_log_likelihood
    from furax.obs.stokes import StokesQU

    names, maps = (
        ("beta_dust", "temp_dust", "beta_pl"),
        StokesQU(*map(jnp.array, data.swapaxes(0, 1))),
    )
    start, low, high = (
        {
            name: jnp.full(own.max() + 1, float(x))
            for name, own, x in zip(names, cells, values, strict=True)
        }
        for values in ((1.54, 20, -3), *zip(*BOUNDS, strict=True))
    )
    loss = partial(
        negative_log_likelihood, dust_nu0=353.0, synchrotron_nu0=30.0, analytical_gradient=True
    )
    known = {"nu": jnp.array(ghz), "d": maps}
    known["N"] = DiagonalOperator(jnp.array(rms[:, None] ** 2), in_structure=maps.structure)
    known["patch_indices"] = {
        f"{name}_patches": jnp.array(own) for name, own in zip(names, cells, strict=True)
    }
    bounds = {"lower_bound": low, "upper_bound": high, "rtol": 1e-18, "atol": 1e-18}

    def fit(first):
        return minimize(
            loss, first, "ADABK0", precondition=True, progress=False, **bounds, **known
        )[0]

    compiled = jax.jit(fit).lower(start).compile()  # outside the timing
    return lambda: list(map(jax.block_until_ready(compiled(start)).get, names))


if __name__ == "__main__":
    fit = {"FGBuster": fgbuster, "FURAX": furax}[sys.argv[1]](**np.load(sys.argv[2]))
    began = time.perf_counter()
    found = fit()
    print(json.dumps([time.perf_counter() - began, [np.ravel(each).tolist() for each in found]]))
