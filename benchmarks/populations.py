"""The mixture fit, beside NumPyro's NUTS and dynesty. It needs the `bench` extra."""

import math
import os
import time
import tracemalloc

import numpy as np
from harness import Row, configured, fastest
from widths import at_each_width

import dustsep
from dustsep.populations.analysis import MixtureAnalysis
from dustsep.populations.fit import diagnose_draws
from dustsep.populations.points import Points
from dustsep.populations.settings import Lines
from dustsep.sampling.hmc import Hmc
from dustsep.sampling.nested import Dynesty
from dustsep.workflows.populations.mixture import set_up_mixtures

POINTS = 19_660


def two_lines(count, seed=0):
    """Like the mixture paper's 857 × 353 GHz, with uneven noise."""
    random = np.random.default_rng(seed)
    x, label = random.lognormal(0.2, 0.5, count), (random.random(count) < 0.22).astype(int)
    sigma_x, sigma_y = random.uniform(1e-3, 3e-3, count), random.uniform(1e-3, 2e-3, count)
    y = np.take([0.093, 0.110], label) * x + 0.02 + random.normal(0, np.take([5.4e-3, 1e-2], label))
    return random.normal(x, sigma_x), random.normal(y, sigma_y), sigma_x, sigma_y


def job_for(arrays, sampler, **options):
    model = Lines(**options)
    return MixtureAnalysis(Points.of_arrays(*arrays), model, sampler, 0, "benchmark").job(model)


def nuts_sampler(potential, size, draws=1000):
    """NumPyro on one thread, in coordinates that are already white. Its warm-up is not timed."""
    import jax
    from numpyro.infer import MCMC, NUTS

    kernel = NUTS(potential_fn=potential, adapt_mass_matrix=False)
    mcmc = MCMC(kernel, num_warmup=200, num_samples=draws, progress_bar=False)
    mcmc.warmup(jax.random.key(0), init_params=np.zeros(size))
    state = mcmc.post_warmup_state

    @jax.jit
    def run(key):
        def step(now, _):
            now = kernel.sample(now, (), {})
            return now, now.z

        return jax.lax.scan(step, state._replace(rng_key=key), length=draws)[1]

    return lambda: np.asarray(run(jax.random.key(1)))


def one_thread_jax():
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # XLA's own threads inherit this
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.numpy.zeros(1).block_until_ready()
    os.sched_setaffinity(0, cores)
    return jax


def numpyro_potential(posterior, shape):
    """The same posterior in JAX. Its Cholesky is written out, as LAPACK's for each pixel is slower."""
    jax = one_thread_jax()
    jnp, frame, size = jax.numpy, posterior.frame, posterior.bands
    places, u = np.tril_indices(size), frame.shared_response
    (levels, counts), (mean, width) = posterior.layout.levels, posterior.layout.prior

    def covariance(root, entries):
        factor = jnp.zeros((size, size)).at[places].set(entries)
        factor = root @ jnp.where(np.eye(size, dtype=bool), jnp.exp(factor), factor)
        return factor @ factor.T

    def log_density(row):
        offset, turn = row[: 2 * size].reshape(2, size) @ frame.roots[2].T
        faint, bright = map(covariance, frame.roots[:2], row[2 * size : -2].reshape(2, -1))
        slope, growth, factor, white = frame.rough_slope + turn, bright - faint, {}, []
        for i in range(size):
            for j in range(i + 1):
                value = faint[i, j] + frame.growth * growth[i, j] + frame.shared * (u[i] * u[j])
                value += frame.x_variance * (slope[i] * slope[j])
                value -= sum(factor[i, k] * factor[j, k] for k in range(j))
                factor[i, j] = jnp.sqrt(value + frame.noise[i]) if i == j else value / factor[j, j]
            residual = frame.residuals[i] - offset[i] - turn[i] * frame.x
            white.append((residual - sum(factor[i, k] * white[k] for k in range(i))) / factor[i, i])
        log_root = jnp.log(math.prod(factor[i, i] for i in range(size)))
        return row[-2] + row[-1] * frame.level - sum(each**2 for each in white) / 2 - log_root

    def potential(white):
        z = shape.centre + shape.root @ white
        rows = z.reshape(2, -1)
        odds = counts @ jax.nn.logsumexp(rows[:, -2:-1] + rows[:, -1:] * levels, axis=0)
        likelihood = jnp.logaddexp(*map(log_density, rows)).sum() - odds
        return (((z - mean) / width) ** 2).sum() / 2 - likelihood

    step = np.ones(len(shape.centre))
    ours = posterior(shape.centre + shape.root @ step)[0] - posterior(shape.centre)[0]
    assert abs(jax.jit(potential)(0 * step) - jax.jit(potential)(step) - ours) < 1e-3
    return potential


def rates(job, draws):
    """The effective draws a second of four chains with their warm-up, and of NUTS without its own."""
    posterior, shape, drawn = job.posterior, job.found.maxima[0].shape, {}
    nuts = nuts_sampler(numpyro_potential(posterior, shape), posterior.size, draws)

    def theirs():
        drawn["theirs"] = shape.centre + nuts()[None] @ shape.root.T

    def ours():
        drawn["ours"] = np.array([job.chain(index).positions for index in range(4)])

    seconds = fastest(2, ours=ours, theirs=theirs)
    return [
        diagnose_draws(posterior.values(drawn[name]), posterior.fitted, 0).effective_draws.min()
        / each
        for name, each in seconds.items()
    ]


def pair_against_numpyro():
    arrays = two_lines(POINTS)
    ours, theirs = rates(job_for(arrays, Hmc()), 2000)
    yield Row(
        "A pair's HMC against whitened NumPyro NUTS, effective draws a second",
        f"{ours / theirs:.0f}× ({ours:,.0f} against {theirs:,.0f})",
        "50×",
    )
    seconds = fastest(3, whole=lambda: dustsep.fit_mixture(*arrays))["whole"]
    overall = float(dustsep.fit_mixture(*arrays)["effective_draws"]) / seconds
    yield Row(
        "The whole `fit_mixture` call against that, with its search and verdict",
        f"{overall / theirs:.0f}× ({seconds:.2f} s)",
        "10×",
    )


def multiband_against_numpyro():
    analysis = set_up_mixtures(*configured("model=multiband"))[1].analysis("multiband")
    ours, theirs = rates(analysis.job(analysis.model), 1000)
    yield Row(
        "Multiband HMC against whitened NumPyro NUTS, effective draws a second",
        f"{ours / theirs:.0f}× ({ours:,.0f} against {theirs:,.1f})",
        "50×",
    )


def against_dynesty():
    arrays = two_lines(POINTS)
    seconds = fastest(3, ours=lambda: job_for(arrays, Hmc()).evidence())["ours"]
    ours = job_for(arrays, Hmc()).evidence()
    # The fewest live points that reach ±0.5, as the error goes as one over their root.
    nested = job_for(arrays, Dynesty(live_points=240, remaining_evidence=0.5, guided=False))
    start = time.perf_counter()
    theirs = nested.nested()[1]
    ratio = (time.perf_counter() - start) / seconds
    agreement = f"±{ours.error:.2f} against ±{theirs.error:.2f}; "
    agreement += f"they differ by {abs(ours[0] - theirs[0]):.2f}"
    return [
        Row(
            "Evidence, search included, against dynesty from the prior, on the same kernel",
            f"{ratio:.0f}× ({agreement})",
            "100×",
        )
    ]


def scaling():
    costs = []
    for count in (200_000, 2_000_000):
        arrays = two_lines(count)
        tracemalloc.start()
        seconds = fastest(1, warm=False, fit=lambda arrays=arrays: dustsep.fit_mixture(*arrays))[
            "fit"
        ]
        costs.append((seconds / count, tracemalloc.get_traced_memory()[1] / count))
        tracemalloc.stop()
    (small_time, small_memory), (large_time, large_memory) = costs
    measured = f"time {large_time / small_time:.2f}×, "
    measured += f"memory {large_memory / small_memory:.2f}× ({large_memory:.0f} bytes)"
    return [Row("`fit_mixture`, cost a point at 2,000,000 against 200,000", measured, "1×")]


BENCHMARKS = [
    *map(at_each_width, (pair_against_numpyro, multiband_against_numpyro)),
    against_dynesty,
    scaling,
]
