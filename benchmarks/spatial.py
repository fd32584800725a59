"""The spatial sampler's time against the number of pixels."""

import numpy as np
from harness import Row, fastest
from populations import job_for, two_lines

from dustsep.populations.spatial import with_spatial_prior
from dustsep.sampling.hmc import Hmc


def spatial_scaling():
    calls, settings = {}, Hmc(chains=2, draws=20, warmup=20)
    for nside in (64, 256):
        job = job_for(two_lines(12 * nside**2), settings, fraction_trend=False)
        fit = job.run()
        calls[str(nside)] = lambda job=job, fit=fit: with_spatial_prior(
            fit, job.posterior, settings, np.random.default_rng(0)
        )
    seconds = fastest(1, **calls)
    yield Row(
        "Spatial sampler, time a pixel at nside 256 over that at 64",
        f"{seconds['256'] / seconds['64'] / 16:.2f}×",
        "linear",
    )


BENCHMARKS = [spatial_scaling]
