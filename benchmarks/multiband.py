"""The multiband fit beside whitened NumPyro, and the spatial sampler against the number of pixels."""

import math

import numpy as np
from harness import Row, configured, fastest
from populations import job_for, nuts_sampler, one_thread_jax, two_lines

from dustsep.populations.multiband.fit import find_maxima
from dustsep.populations.spatial import with_spatial_prior
from dustsep.sampling.diagnostics import diagnose
from dustsep.sampling.hmc import Hmc, run_chain
from dustsep.workflows.populations.multiband import MultibandAnalysis


def numpyro_potential(posterior, shape):
    """The same posterior in JAX. Its Cholesky is written out, as LAPACK's for each pixel is slower."""
    jax = one_thread_jax()
    jnp, points, size = jax.numpy, posterior.points, posterior.bands
    places = np.tril_indices(size)

    def log_density(row):
        slope, offset, u = row[:size], row[size : 2 * size], points.shared_response
        root = jnp.zeros((size, size)).at[places].set(row[2 * size : -2])
        root = jnp.where(np.eye(size, dtype=bool), jnp.exp(root), root)
        scatter, factor, white, logs = root @ root.T, {}, [], 0
        for i in range(size):
            for j in range(i + 1):
                value = (
                    scatter[i, j]
                    + points.x_variance * slope[i] * slope[j]
                    + points.shared * u[i] * u[j]
                )
                value -= sum(factor[i, k] * factor[j, k] for k in range(j))
                factor[i, j] = jnp.sqrt(value + points.noise[i]) if i == j else value / factor[j, j]
            residual = points.y[i] - offset[i] - slope[i] * points.x
            white.append((residual - sum(factor[i, k] * white[k] for k in range(i))) / factor[i, i])
            logs -= white[i] ** 2 / 2
        return logs - jnp.log(math.prod(factor[i, i] for i in range(size)))

    def potential(white):
        z = shape.centre + shape.root @ white
        rows = z.reshape(2, -1)
        shares = jax.nn.log_softmax(rows[:, -2:-1] + rows[:, -1:] * points.level, axis=0)
        likelihood = jnp.logaddexp(*(log_density(rows[k]) + shares[k] for k in range(2))).sum()
        return (((z - posterior.prior_mean) / posterior.prior_width) ** 2).sum() / 2 - likelihood

    step = np.ones(len(shape.centre))
    ours = posterior(shape.centre + shape.root @ step)[0] - posterior(shape.centre)[0]
    assert abs(jax.jit(potential)(0 * step) - jax.jit(potential)(step) - ours) < 1e-4
    return potential


def multiband_against_numpyro():
    posterior = MultibandAnalysis(*configured("model=multiband")).posterior("k2")
    shape = find_maxima(posterior, np.random.default_rng(0))[0].shape
    nuts, drawn = nuts_sampler(numpyro_potential(posterior, shape), len(shape.centre), 300), {}
    nuts()

    def theirs():
        drawn["theirs"] = shape.centre + nuts() @ shape.root.T

    def ours():
        drawn["ours"] = run_chain(posterior, shape, Hmc(), np.random.default_rng(1)).positions

    seconds, rates = fastest(1, warm=False, theirs=theirs, ours=ours), {}
    for name, positions in drawn.items():
        values = posterior.values(positions)["slope"].reshape(1, len(positions), -1)
        rates[name] = (
            diagnose(np.dstack([values, positions[None]])).effective_draws.min() / seconds[name]
        )
    yield Row(
        "Multiband HMC against whitened NumPyro NUTS, effective draws a second",
        f"{rates['ours'] / rates['theirs']:.0f}× ({rates['ours']:,.0f} against {rates['theirs']:,.1f})",
        "10×",
    )


def spatial_scaling():
    calls, settings = {}, Hmc(chains=2, draws=20, warmup=20)
    for nside in (64, 256):
        job = job_for(two_lines(12 * nside**2), settings)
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


BENCHMARKS = [multiband_against_numpyro, spatial_scaling]
