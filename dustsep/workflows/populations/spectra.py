"""The populations' spectra in the result: from one pair's labels, or from all bands' slopes."""

from dataclasses import replace

import numpy as np

from dustsep.model.instrument import Instrument
from dustsep.populations import membership
from dustsep.populations.axes import Axes, dust_frequencies, usual_reference
from dustsep.populations.blackbody import Blackbody
from dustsep.populations.fit import MixtureFit, Streams
from dustsep.populations.points import Points
from dustsep.populations.settings import Mixture
from dustsep.populations.spectra import RatioSpectra
from dustsep.results.store import Group, Variable, labels
from dustsep.workflows.populations.nodes import DRAWS, POPULATION


def with_blackbodies(
    group: Group, fit: MixtureFit, blackbody: Blackbody, streams: Streams
) -> Group:
    """Add draws of each population's T and β, and the χ² of one blackbody against its slopes."""
    slopes = np.concatenate(fit.draws["slope"]).swapaxes(0, 1)
    draws, chi2 = zip(
        *(blackbody.draws(own, streams("spectra", index)) for index, own in enumerate(slopes)),
        strict=True,
    )
    temperature, beta = np.stack(draws, axis=-1).reshape(2, *fit.draws["fraction"].shape)
    posterior = {"T": Variable(DRAWS, temperature, "K"), "beta": Variable(DRAWS, beta)}
    misfit = Variable(POPULATION, chi2, "1", "of a modified blackbody against the slopes")
    return replace(
        group,
        variables={**group.variables, "spectrum_chi2": misfit},
        children={"posterior": Group({**group.children["posterior"].variables, **posterior})},
    )


def pair_spectra(
    axes: Axes, model: Mixture, fit: MixtureFit, points: Points, random: np.random.Generator
) -> dict[str, Group]:
    """Return the child `spectra`, unless frequencies are too few or a filter has taken the mean."""
    ghz, count = dust_frequencies(axes.group.bands), fit.draws["slope"].shape[2]
    if len(ghz) < 3 or model.high_pass or not model.spectra or not points.pair:
        return {}
    reference = usual_reference(ghz)
    others = [name for name in ghz if name != reference]
    maps = np.array([axes[name].values[points.used] for name in (reference, *others)])
    is_sure = ~(membership.significance(fit.probability)[:count] < model.spectra.min_significance)
    x, y = points.values[list(points.pair)]
    present, factors = (
        np.isfinite(maps[0]),
        np.array([axes.factors(name) for name in (reference, *others)]),
    )
    ratios = RatioSpectra(
        Blackbody(Instrument(axes.group.bands), factors, model.spectra),
        fit.probability[:count, present],
        is_sure[:, present],
    )
    spectra = ratios.fit(maps[:, present])
    residual = y - fit.likeliest["slope"] @ fit.likeliest["fraction"] * x
    by_chance = ratios.one_population_separation(maps[:, present], residual[present], random)
    by_band, by_other = (*POPULATION, "band"), (*POPULATION, "other")
    node = {
        "population": Variable(POPULATION, np.arange(count)),
        "other": Variable(("other",), np.arange(count)),
        **labels("band", others),
        "frequency": Variable(("band",), [ghz[name] for name in others], "GHz"),
        "percentile": Variable(("percentile",), [16, 50, 84]),
        "T": Variable(("T",), ratios.temperatures, "K"),
        "beta": Variable(("beta",), ratios.betas),
        "confident_pixels": Variable(POPULATION, ratios.is_sure.sum(axis=1)),
        "ratio": Variable((*by_band, "percentile"), spectra.ratios),
        "model_ratio": Variable(by_band, spectra.model_ratios),
        "ln_likelihood_grid": Variable((*POPULATION, "T", "beta"), spectra.ln_likelihood),
        "best_T": Variable(POPULATION, spectra.best[:, 0], "K"),
        "best_beta": Variable(POPULATION, spectra.best[:, 1]),
        "separation": Variable(by_other, spectra.separation, "1", "σ at which contours touch"),
        "separation_one_population": Variable(
            by_other, by_chance, "1", "the same on skies with one"
        ),
    }
    return {"spectra": Group(node, {"reference": reference})}
