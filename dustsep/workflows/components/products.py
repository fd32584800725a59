"""The hot/cold paper's further products, at an nside of their own: residuals, correlations, spectra,
shares, and the single modified blackbody."""

from itertools import combinations

import numpy as np

from dustsep.inference.problem import PointFit, Problem
from dustsep.inference.statistics import pearson_of
from dustsep.likelihood.amplitudes import amplitudes
from dustsep.likelihood.design import REGION, band_rows
from dustsep.model.laws import Law
from dustsep.model.parameters import with_parameters
from dustsep.model.planes import known_maps
from dustsep.products.cleaning import dust_shares
from dustsep.products.maps import efficiency, emission
from dustsep.products.settings import Products
from dustsep.results.layout import BAND_UNIT
from dustsep.results.store import Store, Variable, labels, map_attributes, pair_name
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere
from dustsep.workflows.components.best_maps import MapSummary
from dustsep.workflows.components.nodes import band_labels
from dustsep.workflows.components.one_dust import single_dust_node

_SKY_FRACTIONS = (0.70, 0.94)
_BAND_MAP = ("band", "pixel")


def _store_residuals(store: Store, problem: Problem, best: PointFit, summary: MapSummary) -> None:
    bands, free = problem.group.bands, problem.sky.free
    gain, response = (
        best.gain[: len(bands)],
        problem.sky.matrix(best.vector)[: len(free), : len(bands)],
    )
    ghz = np.array([band.frequency_ghz for band in bands])
    to_mjy = np.array([band.conversion(band.unit, "MJy/sr") for band in bands])
    weights = (ghz == np.unique(ghz)[:, None]) * problem.group.typical_weights / to_mjy**2
    factors = (weights / weights.sum(axis=1, keepdims=True) * to_mjy / gain).astype(np.float32)
    coadded = [
        np.array([row[row != 0] @ maps[row != 0] for row in factors]) for maps in summary.bands[:2]
    ]
    by_frequency = ("frequency", "pixel")
    node = {
        **band_labels(problem, slice(len(bands))),
        "frequency": Variable(("frequency",), np.unique(ghz), "GHz"),
        "residual": Variable(_BAND_MAP, summary.bands[1], BAND_UNIT, "data less model"),
        **labels("component", free),
        "response": Variable(("component", "band"), response, BAND_UNIT, "for unit amplitude"),
        "noise_rms": Variable(
            ("band",),
            np.sqrt(np.nanmedian(summary.bands[2], axis=1)),
            BAND_UNIT,
            "median, in these pixels",
        ),
        "frequency_dust": Variable(
            by_frequency, coadded[0], "MJy/sr", "data less every term but dust"
        ),
        "frequency_residual": Variable(by_frequency, coadded[1], "MJy/sr"),
    }
    store.write("residuals", node, map_attributes(summary.nside))


def _store_polarised_residuals(store: Store, problem: Problem, summary: MapSummary) -> None:
    (_, q, q_variance), (_, u, u_variance) = summary.planes[-2:]
    variances = np.ma.masked_invalid(np.hstack([q_variance, u_variance]))
    rms = np.sqrt(np.ma.median(variances, axis=1).filled(np.nan))
    node = band_labels(problem, slice(len(q))) | {
        "q": Variable(_BAND_MAP, q, BAND_UNIT, "data less model"),
        "u": Variable(_BAND_MAP, u, BAND_UNIT, "data less model"),
        "noise_rms": Variable(("band",), rms, BAND_UNIT, "median, in these pixels"),
    }
    store.write("polarised_residuals", node, map_attributes(summary.nside))


def _store_low_resolution(store: Store, problem: Problem, best: PointFit) -> Array:
    """Returns those bands' efficiencies."""
    pixels, count = problem.coverage.low, problem.sky.main_count
    if pixels is None or problem.low is None:
        return np.empty(0)
    # The amplitudes are fitted to all bands, so the residuals are those that χ² counts.
    matrix, part = problem.sky.matrix(best.vector), slice(0, len(pixels.flags))
    amplitude = amplitudes(pixels, problem.exact.design(matrix, sky=1), part)[0]
    sources = np.vstack([amplitude, known_maps(pixels.maps, problem.sky.holdings.known[0], part)])
    (dust,), (other,) = emission(problem.sky, matrix[:, count:], sources[None])
    data, weight = (each[count:] for each in band_rows(pixels, part))
    data[(weight == 0) | (pixels.flags == 0)] = np.nan
    maps = {"data": data, "model": dust + other, "residual": data - dust - other}
    node = {
        name: Variable(_BAND_MAP, values[:, : problem.low.pixel_count], BAND_UNIT)
        for name, values in maps.items()
    }
    store.write(
        "low_resolution",
        band_labels(problem, slice(count, None)) | node,
        map_attributes(problem.low.nside),
    )
    r, s = (
        np.nan_to_num(values * (pixels.flags & REGION > 0))
        for values in (maps["residual"], data - other)
    )
    members = np.isfinite(data) & (pixels.flags & REGION > 0)
    return efficiency(np.array([members, r, r * r, s, s * s]).sum(axis=2))


def _comparisons(
    problem: Problem, best: PointFit, summary: MapSummary, dust: dict[str, Law]
) -> dict[str, Variable]:
    """The correlation matrix, and each free dust map at each tracer's resolution."""
    group = problem.group
    templates = {law.template: name for name, law in dust.items()}
    tracers = [
        name for name in problem.statistics.tracers if name not in templates and name not in dust
    ]
    maps = {name: summary.components[name] for name in dust} | {
        name: sphere.degrade_in_pieces(group.map(name), summary.nside) for name in tracers
    }
    blurs = {
        name: group.map_info[source].blur_arcmin
        if (source := dust[name].template if name in dust else name)
        else 0.0
        for name in maps
    }
    region = (
        sphere.degrade_in_pieces(
            problem.pixels.flags[: group.pixel_count] & REGION > 0, summary.nside
        )
        > 0.5
    )
    exact = {
        p: r
        for p, r in zip(problem.statistics.pairs, best.correlation, strict=True)
        if np.isfinite(r)
    }
    matrix, seen = np.eye(len(maps)), {}
    for (i, first), (j, second) in combinations(enumerate(maps), 2):
        blur = max(blurs[first], blurs[second])
        x, y = (
            harmonics.smooth(maps[name], np.sqrt(blur**2 - blurs[name] ** 2), problem.team.threads)
            for name in (first, second)
        )
        seen[first, second] = x = np.where(region, x, np.nan)
        matrix[i, j] = matrix[j, i] = exact.get(pair_name(first, second), pearson_of(x, y))
    free, shape = list(problem.statistics.dust), (len(tracers), len(region))
    smoothed = np.reshape(
        [seen[name, tracer] for name in free for tracer in tracers], (len(free), *shape)
    )
    return {
        **labels("map", list(maps)),
        **labels("other_map", list(maps)),
        **labels("tracer", tracers),
        **labels("dust_map", free),
        "correlation_matrix": Variable(
            ("map", "other_map"), matrix, "1", "at the coarser resolution of each pair"
        ),
        "tracer_map": Variable(
            ("tracer", "pixel"),
            np.reshape([maps[name] for name in tracers], shape).astype(np.float32),
            "the tracer's",
        ),
        "dust_at_tracer": Variable(
            ("dust_map", "tracer", "pixel"), smoothed.astype(np.float32), "uK_RJ", "on the region"
        ),
    }


def _spectra(problem: Problem, summary: MapSummary, dust: dict[str, Law]) -> dict[str, Variable]:
    frequencies = [band.frequency_ghz for band in problem.sky.bands]
    ghz = np.geomspace(min(frequencies) / 1.5, max(frequencies) * 1.5, 100)
    brightness = summary.bands[0, np.argmax(frequencies[: problem.sky.main_count])]
    cuts = [brightness <= np.nanquantile(brightness, fraction) for fraction in _SKY_FRACTIONS]
    rms = [
        [
            np.sqrt(np.nanmean(summary.components[name][cut] ** 2)) * 1e6 * law.spectrum(ghz)
            for cut in cuts
        ]
        for name, law in dust.items()
    ]
    shares = np.array(list(dust_shares(dust, summary.components).values()), np.float32)
    return {
        **labels("dust", list(dust)),
        "frequency": Variable(("frequency",), ghz, "GHz"),
        "sky_fraction": Variable(("sky_fraction",), _SKY_FRACTIONS),
        "sed": Variable(
            ("dust", "sky_fraction", "frequency"),
            rms,
            "uK_RJ",
            "rms on the faintest part of the sky",
        ),
        "share": Variable(("dust", "pixel"), shares, "1", "of all the dust at 545 GHz"),
    }


def store_products(
    store: Store, settings: Products, problem: Problem, best: PointFit, summary: MapSummary
) -> Array:
    """Write the further products of the best fit, and return every band's efficiency."""
    attributes, stokes = map_attributes(summary.nside), problem.group.stokes
    if "Q" in stokes:
        _store_polarised_residuals(store, problem, summary)
    if "I" not in stokes:
        return efficiency(summary.band_sums.sum(axis=1))
    _store_residuals(store, problem, best, summary)
    dust = {
        name: law
        for name, law in with_parameters(
            problem.sky.components, problem.sky.parameters.named(best.vector)
        ).items()
        if law.is_dust
    }
    if dust:
        store.write(
            "dust",
            _comparisons(problem, best, summary, dust) | _spectra(problem, summary, dust),
            attributes,
        )
    if dust and len({band.frequency_ghz for band in problem.group.bands}) >= 3:
        for source in settings.single_dust:
            store.write(
                f"single_dust/{source}",
                single_dust_node(problem, best, summary, source),
                attributes,
            )
    return np.append(
        efficiency(summary.band_sums[:, 0]), _store_low_resolution(store, problem, best)
    )
