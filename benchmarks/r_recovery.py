"""The bias and scatter of r over realisations of PySM's sky, as LiteBIRD sees it."""

import tempfile
from itertools import product

import numpy as np
from harness import command, configured
from pysm_sky import cmb_with_true_indices, patches, sky

import dustsep
from dustsep.products.cosmology import BModeModel, TensorLikelihood
from dustsep.products.spectra.planning import estimator_for
from dustsep.simulate.polarised import PolarisedObservation
from dustsep.sky.masks import read_mask

REALISATIONS, TRUE_RS, BEST_FOR_R = 100, (0, 0.01), (16, 0, 2)


def r_rows(label, best, errors, sigmas):
    for r, own, error, gap in zip(TRUE_RS, 1e3 * best, 1e3 * errors, sigmas, strict=True):
        bias = f"{own.mean() - 1e3 * r:.2f} ± {own.std(ddof=1) / np.sqrt(len(own)):.2f}"
        covered = f"{np.mean(gap < 1):.0%} and {np.mean(gap < 1.96):.0%}"
        yield label, f"{r:g}", bias, f"{own.std(ddof=1):.2f}", f"{np.median(error):.2f}", covered


def r_with_true_indices():
    config = configured(*sky(32))[0]
    observation, products = PolarisedObservation(config.dataset), config.model.products
    skies = list(map(observation.realisation, range(2 * REALISATIONS)))
    estimator = estimator_for(products.spectra, skies[0][0], read_mask(config.mask, 32), "QU")
    model, errors = (
        BModeModel(estimator),
        [cmb_with_true_indices(observation, g) - c for g, c in skies],
    )

    def power(maps):
        return model.means @ estimator.spectra(estimator.transform(maps))[model.row]

    noise = np.mean(list(map(power, errors[REALISATIONS:])), axis=0) + model.leakage
    table = np.empty((3, len(TRUE_RS), REALISATIONS))
    for (index, r), number in product(enumerate(TRUE_RS), range(REALISATIONS)):
        measured = power(errors[number] + observation.cmb(number, r))
        modes = model.modes(measured, model.counts, noise, 0 * noise)
        likelihood = TensorLikelihood.of(modes, products.cosmology, 1.0)
        table[:, index, number] = *likelihood.estimate[:2], likelihood.sigmas_from(r)
    yield from r_rows("The true indices", *table)


def r_of_fits():
    many = [f"realisations.count={REALISATIONS}", f"realisations.r={list(TRUE_RS)}", "report=false"]
    for label, overrides in {
        "The default": [],
        f"Patches {BEST_FOR_R}": patches(BEST_FOR_R),
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            command(*sky(32), *many, *overrides, f"output={folder}", ranks=2)
            node = dustsep.open_result(folder)["realisations"]
            yield from r_rows(
                label, *(node[k].values for k in ("r_best", "r_error", "sigmas_from_truth"))
            )


BENCHMARKS = [r_of_fits, r_with_true_indices]
