"""Estimate a run's memory, disk and time from its settings and sizes alone.

Each part of a run has one function, which `costs_of` lists. The coefficients were measured on one
core of the machine in docs/performance.md.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from dustsep.inference.grid import Plan
from dustsep.inference.varying.layouts import cell_count
from dustsep.inference.varying.posterior import RMS_DRAWS
from dustsep.model.variation import FINEST_NSIDE, MAX_CELLS
from dustsep.populations.settings import Mixture, SkyMixture
from dustsep.results.store import MAP_CHUNK
from dustsep.sampling.hmc import Hmc
from dustsep.sky import sphere
from dustsep.sky.settings import FileDataset
from dustsep.sky.stokes import plane_pairs
from dustsep.workflows.components.varying.settings import all_layouts, is_varying
from dustsep.workflows.config import Components, HotColdMixture, RunConfig

_FILE_BYTES = 8192  # that a chunk of the result takes beyond its values, with its folder
_PASS_SECONDS = 0.8e-9  # of one pass over the sky, for each pixel of each band
_SEARCH_PASSES = 60
_BEAM_GROUPS = 6  # that the ranks of a native solve can count on having to share
_MIXTURE_SEARCH_DRAWS = 2500  # the search, verdict and evidence of one model, counted as draws


@dataclass(frozen=True)
class Job:
    """A job is a run's settings, with the sizes that its files' headers give.

    `band_nsides` and `map_nsides` are those of the files of the full-resolution bands and of the
    maps. `sky_share` is the share of the pixels that the region is expected to have, and `mixtures`
    has the number of maps in each mixture.
    """

    config: RunConfig
    band_nsides: tuple[int, ...]
    map_nsides: tuple[int, ...]
    low_bands: int = 0
    sky_share: float = 1.0
    mixtures: tuple[int, ...] = ()
    plan: Plan | None = None

    @property
    def pixels(self) -> int:
        """Return the number of pixels at the working nside."""
        return sphere.pixel_count(self.config.dataset.nside)

    @property
    def bands(self) -> int:
        """Return the number of bands, of either resolution."""
        return len(self.band_nsides) + self.low_bands

    @property
    def planes(self) -> int:
        """Return the number of Stokes parameters."""
        return len(self.config.dataset.stokes)

    @property
    def prepared_bytes(self) -> int:
        """Return the size of the prepared dataset, which is mapped and not held in memory."""
        each = 8 * self.planes + 4 * len(plane_pairs(self.config.dataset.stokes))
        return self.pixels * (each * len(self.band_nsides) + 4 * len(self.map_nsides))

    @property
    def free(self) -> int:
        """Return the number of amplitudes that are free in each pixel, over all the planes."""
        return sum(
            law.template is None and (plane == "I" or law.polarised)
            for law in self.config.component_model.components.values()
            for plane in self.config.dataset.stokes
        )

    @property
    def pass_seconds(self) -> float:
        """Return the time of one pass of the component fit over the sky.

        Correlated noise couples each plane to the others.
        """
        return _PASS_SECONDS * self.pixels * len(self.band_nsides) * self.planes**2

    @property
    def points(self) -> int:
        """Return the number of grid points, with those of one round of `grid=refine`."""
        count = len(self.plan.points) if self.plan else 0
        if refine := self.config.grid.refine:
            dusts = sum(law.is_dust for law in self.config.component_model.components.values())
            count += dusts * (
                refine.wide_points**2 + refine.dense.plane_points**2 + refine.dense.line_points
            )
        return count


@dataclass(frozen=True)
class Cost:
    """This is what one part of a run takes: bytes of memory and disk, and seconds of one core.

    `keys` are the config keys that set its size. At most `ranks` ranks can share it.
    """

    part: str
    keys: str
    memory: float = 0.0
    disk: float = 0.0
    seconds: float = 0.0
    ranks: float = 1
    is_threaded: bool = True

    def wall_seconds(self, ranks: int, threads: int) -> float:
        """Return the time on that many ranks, each with that many threads."""
        return self.seconds / min(ranks, self.ranks) / (threads if self.is_threaded else 1)


def preparation(job: Job) -> Cost:
    """Return the cost of preparing the dataset, whose disk is that of its scratch files."""
    dataset, nsides = job.config.dataset, job.band_nsides + job.map_nsides
    counts = [max(sphere.pixel_count(nside), job.pixels) for nside in nsides]
    is_transformed = not isinstance(dataset, FileDataset) or any(
        band.fwhm_arcmin is not None or band.beam
        for band in dataset.bands.values()
        if not band.nside
    )
    # A spherical harmonic transform's cost for each pixel grows with nside.
    each = 2e-7 * max(1, max(nsides) / 4096) if is_transformed else 6e-8
    memory = 20 * max(counts) if is_transformed else 12 * job.pixels
    if job.planes > 1:  # each row of the covariance is read, turned and averaged too
        rows = job.planes + len(plane_pairs(dataset.stokes))
        each, memory = each * (job.planes + rows), memory * job.planes + 12 * rows * job.pixels
    return Cost(
        "preparation", "dataset.nside", memory, job.prepared_bytes, each * sum(counts), len(nsides)
    )


def _scans(job: Job) -> Cost:
    sampler = job.config.component_sampler
    chain = 2 * sampler.scan_draws
    exact = 2e-3 + 2 * job.pass_seconds + 1.2e-8 * chain * job.bands
    seconds = job.points * exact
    if sampler.scan == "compressed":
        seconds = (
            job.points * (2e-4 + 1.2e-8 * chain * job.bands)
            + min(sampler.recomputed, job.points) * exact
        )
    table = job.points * (32 * job.bands + 200)
    memory = 2 * table + min(job.points, 64) * chain * 100
    return Cost(
        "scans", "grid.scans or sampler.scan_draws", memory, table, seconds, max(job.points, 1)
    )


def _kept_maps(job: Job) -> Cost:
    keep = job.config.grid.keep
    count = sum(int(kept.sum()) for kept in job.plan.kept.values()) if job.plan else 0
    if job.config.grid.refine and (keep.points or keep.scans):  # whose points are not known yet
        count = job.points if keep.points in ("all", ()) else len(keep.points)
    each = 4 * job.free * min(sphere.pixel_count(keep.nside), job.pixels)
    seconds = count * (3 * job.pass_seconds + 5e-3 * job.free)
    disk = count * (each + job.free * _FILE_BYTES)
    return Cost("kept maps", "grid.keep", 4 * each * bool(count), disk, seconds, max(count, 1))


def _search(job: Job) -> Cost:
    """Return the cost of the masks, the search, the errors and the systematics."""
    draws = job.config.component_sampler.rms_draws * job.bands
    seconds = 2 + 2e-6 * draws + _SEARCH_PASSES * job.pass_seconds
    return Cost(
        "search and errors",
        "dataset.nside or sampler.rms_draws",
        6 * job.pixels + 430 * draws,
        0,
        seconds,
    )


def _chain_steps(job: Job) -> Cost:
    """Return the cost of the chains that read every pixel at each step."""
    sampler = job.config.component_sampler
    steps = sampler.chains * (sampler.draws + sampler.warmup)
    each = 1e-3 + job.pass_seconds * (4 if sampler.posterior == "gibbs_plain" else 1.5)
    keys = "sampler.chains, sampler.draws or sampler.warmup"
    return Cost(
        "chains", keys, 32 * steps * job.bands, 24 * steps * job.bands, steps * each, sampler.chains
    )


def _posterior_draws(job: Job) -> Cost:
    sampler = job.config.component_sampler
    values = sampler.chains * sampler.draws * job.bands
    keys = "sampler.chains or sampler.draws"
    return Cost("posterior draws", keys, 64 * values, 16 * values, 2e-7 * values, is_threaded=False)


def _best_maps(job: Job) -> Cost:
    model = job.config.component_model
    coarse = min(sphere.pixel_count(model.products.nside), job.pixels) * len(job.band_nsides)
    coarse *= job.planes
    disk = 4 * job.pixels * (2 * len(model.components) * job.planes + 2) + 12 * coarse
    memory = 600 * job.planes * min(job.pixels, MAP_CHUNK // 2) + 40 * coarse
    seconds = 50 * job.pass_seconds + 2e-7 * coarse
    keys = "dataset.nside or model.products.nside"
    return Cost("best maps", keys, memory, disk, seconds, math.ceil(2 * job.pixels / MAP_CHUNK))


def _map_draws(job: Job) -> Cost:
    draws, chunks = job.config.component_sampler.map_draws, math.ceil(2 * job.pixels / MAP_CHUNK)
    maps = draws * job.free
    seconds = draws * 5 * job.pass_seconds + 2e-4 * maps * chunks
    disk = maps * (4 * job.pixels + chunks * _FILE_BYTES)
    return Cost(
        "map draws", "sampler.map_draws", 4 * maps * job.pixels / chunks, disk, seconds, chunks
    )


def _fields(job: Job) -> Cost:
    """Return the cost of the fits whose spectra vary. Patches that a fit chooses count at their finest."""
    nside, bands, memory, seconds = job.config.dataset.nside, len(job.band_nsides), 0.0, 0.0
    layouts = all_layouts(job.config)
    for fits in layouts:
        counts = [
            min(sphere.pixel_count(min(nside, FINEST_NSIDE)), MAX_CELLS / len(fits))
            if fit.chooses_patches
            else cell_count(fit, nside)
            for fit in fits.values()
        ]
        cells, is_smooth = sum(counts), any(fit.smooth for fit in fits.values())
        draws = max(RMS_DRAWS, job.config.component_sampler.map_draws)
        memory = max(memory, 16 * job.pixels * len(fits) + cells * (2000 + 40 * bands + 20 * draws))
        seconds += 1 + 20 * (1 + is_smooth) * (30 * job.pass_seconds + 1.5e-5 * cells)
    maps = 2 + job.config.component_sampler.map_draws
    disk = 4 * job.pixels * maps * max(map(len, layouts))
    return Cost(
        "varying spectra",
        "dataset.nside or the `fit` keys",
        memory,
        disk,
        seconds * (1 + 1 / len(layouts)),
        len(layouts),
    )


def _native_solve(job: Job) -> Cost:
    sampler, working = job.config.component_sampler, job.config.dataset.nside
    nsides = [max(working, min(nside, sampler.nside or nside)) for nside in job.band_nsides]
    values = job.planes * sum(map(sphere.pixel_count, nsides))
    finest = sphere.pixel_count(max(nsides))
    draws, bands = sampler.map_draws, job.config.dataset.bands.values()
    gains = sum(not isinstance(band.gain, float) for band in bands) * sampler.calibrate
    solves = 2 + 2 * sampler.calibrate + gains / 2 + draws
    seconds = solves * 5e-7 * values * max(1, max(nsides) / 1024)
    # The bands' maps are scratch files, and so is what the amplitudes absorb of each gain.
    disk = (12 + job.planes) * values + finest * job.free * (12 * (1 + draws) + 3 * gains)
    memory = 40 * finest * job.free + 8 * min(values, job.planes**2 * len(nsides) * 12 * 256**2)
    keys = "sampler.nside or sampler.map_draws"
    return Cost("native beams", keys, memory, disk, seconds, min(len(nsides), _BEAM_GROUPS))


def _mixture_seconds(job: Job, draws: float) -> float:
    """Return the time to decide every mixture, and to make that many draws of each stored model."""
    model = job.config.model
    assert isinstance(model, SkyMixture)
    evaluations = model.populations * _MIXTURE_SEARCH_DRAWS + _stored_models(job) * draws
    points = job.sky_share * job.pixels * job.planes
    each = sum(1.5e-5 + 1.2e-9 * points * model.populations * (maps - 1) for maps in job.mixtures)
    return evaluations * each + model.spatial * draws * 4e-8 * points * len(job.mixtures)


def _stored_models(job: Job) -> int:
    model = job.config.model
    assert isinstance(model, SkyMixture)
    compared = {each.label for each in model.compared} if isinstance(model, Mixture) else set()
    return len(compared | {model.main.label})


def _mixture_steps(job: Job) -> int:
    """Return how often the sampler evaluates one model's posterior."""
    sampler = job.config.mixture_sampler
    if isinstance(sampler, Hmc):
        return sampler.chains * (sampler.draws + sampler.warmup)
    return 600 * sampler.live_points


def _mixture_maps(job: Job) -> Cost:
    model, maps = job.config.model, sum(job.mixtures)
    assert isinstance(model, SkyMixture)
    memory = (40 * maps + job.sky_share * (300 + 50 * maps)) * job.pixels * job.planes
    disk = (
        job.pixels
        * job.planes
        * (12 * maps + 24 * model.populations * (1 + _stored_models(job)) * len(job.mixtures))
    )
    seconds = 1 + _mixture_seconds(job, 0)
    return Cost("mixtures", "dataset.nside or the mask", memory, disk, seconds, len(job.mixtures))


def _mixture_draws(job: Job) -> Cost:
    model, sampler = job.config.model, job.config.mixture_sampler
    assert isinstance(model, SkyMixture)
    chains, fits = sampler.chains if isinstance(sampler, Hmc) else 1, _stored_models(job)
    sizes = [model.populations * (maps + 1) ** 2 / 4 for maps in job.mixtures]
    draws = chains * sampler.draws
    memory = draws * (20 * fits * sum(sizes) + 250 * max(sizes))
    seconds = _mixture_seconds(job, _mixture_steps(job)) - _mixture_seconds(job, 0)
    key = "population_sampler" if job.config.population_sampler else "sampler"
    return Cost(
        "mixture draws",
        f"{key}.draws",
        memory,
        20 * draws * fits * sum(sizes),
        seconds,
        chains * fits * len(sizes),
    )


def _mixtures_at_points(job: Job) -> Cost:
    sampler, steps = job.config.mixture_sampler, _mixture_steps(job)
    if isinstance(sampler, Hmc):  # a scan's chains stop early
        steps = min(steps, sampler.chains * (250 + sampler.warmup))
    seconds = job.points * _mixture_seconds(job, steps / _stored_models(job))
    return Cost("mixtures at the grid's points", "grid.scans", 0, 0, seconds, max(job.points, 1))


def costs_of(job: Job) -> list[Cost]:
    """Return the cost of each part of a fit that follows the preparation."""
    model = job.config.model
    parts: list[Callable[[Job], Cost]] = []
    if isinstance(model, Components):
        sampler = job.config.component_sampler
        parts += [_scans, _kept_maps, _search, _posterior_draws, _best_maps, _map_draws]
        parts += [_chain_steps] * (sampler.posterior != "gibbs") + [_native_solve] * sampler.native
        parts += [_fields] * is_varying(job.config)
    if isinstance(model, SkyMixture):
        parts += [_mixture_maps, _mixture_draws]
    if isinstance(model, HotColdMixture):
        parts += [_mixtures_at_points]
    return [part(job) for part in parts]
