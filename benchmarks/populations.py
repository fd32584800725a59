"""The mixture fit, beside NumPyro's NUTS and dynesty. It needs the `bench` extra."""

import os
import time
import tracemalloc

import numpy as np
from harness import Row, fastest

import dustsep
from dustsep.populations.fit import MixtureJob
from dustsep.populations.points import Points
from dustsep.populations.posterior import LinePosterior
from dustsep.populations.settings import Lines
from dustsep.sampling.diagnostics import diagnose
from dustsep.sampling.hmc import Hmc
from dustsep.sampling.nested import Dynesty

POINTS = 19_660


def two_lines(count, seed=0):
    """Like the mixture paper's 857 × 353 GHz, with uneven noise."""
    random = np.random.default_rng(seed)
    x, label = random.lognormal(0.2, 0.5, count), (random.random(count) < 0.22).astype(int)
    sigma_x, sigma_y = random.uniform(1e-3, 3e-3, count), random.uniform(1e-3, 2e-3, count)
    y = np.take([0.093, 0.110], label) * x + 0.02 + random.normal(0, np.take([5.4e-3, 1e-2], label))
    return random.normal(x, sigma_x), random.normal(y, sigma_y), sigma_x, sigma_y


def job_for(arrays, sampler):
    return MixtureJob(LinePosterior(Points.checked(*arrays), Lines()), sampler, 0, "benchmark")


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


def numpyro_potential(job, shape):
    """The same posterior in JAX, whitened by the same curvature."""
    jax = one_thread_jax()
    jnp, points, layout = jax.numpy, job.posterior.points, job.coordinates.layout
    ratio = points.variance_y / points.variance_x

    def potential(white):
        z = (shape.centre + shape.root @ white).reshape(2, 4)
        bounded = layout.low[:3] + (layout.high - layout.low)[:3] * jax.nn.sigmoid(z[:, :3])
        m, b, variance = jnp.tan(bounded[:, :1]), bounded[:, 1:2], bounded[:, 2:]
        log_fraction = jax.nn.log_softmax(z[:, 3])
        stretch = (m**2 + ratio**2) / (ratio + m**2) ** 2
        total = stretch * (points.variance_y + m**2 * points.variance_x) + variance
        terms = -0.5 * (stretch * (points.y - b - m * points.x) ** 2 / total + jnp.log(total))
        terms += log_fraction[:, None]
        prior = (jax.nn.log_sigmoid(z[:, :3]) + jax.nn.log_sigmoid(-z[:, :3])).sum()
        prior += log_fraction.sum() - (b**2).sum() / 2 - z[:, 3].mean() ** 2
        return -jnp.logaddexp(terms[0], terms[1]).sum() - prior

    first, second = np.zeros(8), np.ones(8)
    ours = job.posterior(shape.centre + shape.root @ second)[0] - job.posterior(shape.centre)[0]
    assert abs(potential(first) - potential(second) - ours) < 1e-5
    return potential


def effective_draws(job, positions):
    values = job.coordinates.values(positions)
    return diagnose(np.concatenate(list(values.values()), axis=2)).effective_draws.min()


def against_numpyro():
    arrays = two_lines(POINTS)
    job = job_for(arrays, Hmc())
    found = job.search()
    shape = found.maxima[0].shape
    nuts = nuts_sampler(numpyro_potential(job, shape), 8)

    def chains():
        return np.array([job.chain(found, index).positions for index in range(4)])

    def whole():
        return dustsep.fit_mixture(*arrays)

    def gradients():
        return [job.posterior(shape.centre) for _ in range(1000)]

    seconds = fastest(3, nuts=nuts, chains=chains, whole=whole, gradients=gradients)
    theirs = effective_draws(job, (shape.centre + nuts() @ shape.root.T)[None]) / seconds["nuts"]
    ours = effective_draws(job, chains()) / seconds["chains"]
    overall = float(whole()["effective_draws"]) / seconds["whole"]
    return [
        Row(
            "Mixture HMC against whitened NumPyro NUTS, effective draws a second",
            f"{ours / theirs:.0f}× ({ours:,.0f} against {theirs:,.0f}; "
            f"{1e3 * seconds['gradients']:.0f} µs a gradient)",
            "25×",
        ),
        Row(
            "The whole `fit_mixture` call against that",
            f"{overall / theirs:.0f}× ({seconds['whole']:.2f} s)",
            "10×",
        ),
    ]


def against_dynesty():
    arrays = two_lines(POINTS)
    job = job_for(arrays, Hmc())
    seconds = fastest(3, ours=lambda: job.evidence(job.search()))["ours"]
    ours = job.evidence(job.search())
    # The fewest live points that reach ±0.5, as the error goes as one over their root.
    nested = job_for(arrays, Dynesty(live_points=240, remaining_evidence=0.5, guided=False))
    found, start = nested.search(), time.perf_counter()
    theirs = nested.nested(found)[1]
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


BENCHMARKS = [against_numpyro, against_dynesty, scaling]
