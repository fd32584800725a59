"""How right the fits of varying spectra are. DUSTSEP_TEST_DATA names the test data."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import healpy
import numpy as np
from harness import configured

import dustsep
from dustsep.likelihood.design import band_rows
from dustsep.model.laws import Dust
from dustsep.workflows.components.setup import set_up

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from varying_skies import bands, pysm_sky, smooth_field, sync_pulls

BARE = "model.products={systematics:null,single_dust:[],jackknife:false}"
SMOOTH = {"smooth": True}
KINDS = {  # with whether each has two dusts, and its seeds
    "One dust with T = 19.6 ± 2 K": (False, 20),
    "Two dusts, with all ten parameters 3% off the model": (True, 20),
    "One dust with T = 19.6 ± 2 K and β = 1.55 ± 0.1": (False, 6),
    "One dust with a constant spectrum": (False, 6),
}


def data_folder():
    return Path(os.environ["DUSTSEP_TEST_DATA"])


@cache
def challenge():
    folder = data_folder().parent / "cases/components/moved"
    job = configured("dataset=challenge", f"dataset.root={folder}", config_dirs=[folder / "conf"])
    return set_up(*job).problem, healpy.read_map(folder / "truth.fits", None, float, nest=True)


def needs_two_dusts(kind, seed):
    (problem, truth), random = challenge(), np.random.default_rng(seed)
    sky, group, vector = problem.sky, problem.group, problem.sky.parameters.start.copy()
    sources = np.vstack([truth, group.maps[list(sky.template_rows)], np.ones(group.pixel_count)])
    signal, dusts = 0.0, [sky.order.index(name) for name in ("cold", "hot")]
    if KINDS[kind][0]:
        moved = [place for place, each in enumerate(sky.parameters.names) if "freefree" not in each]
        vector[moved] *= 1 + 0.03 * random.choice([-1, 1], len(moved))
    else:
        values = {
            "T": 19.6
            + 2 * ("T =" in kind) * smooth_field(group.nside, seed).clip(-3.5, 3.5)[:, None],
            "beta": 1.55 + 0.1 * ("β =" in kind) * smooth_field(group.nside, seed + 99)[:, None],
        }
        signal = sky.instrument.read(partial(Dust(T=19.6, beta=1.55).emission, values=values)).T
        signal, sources[dusts] = signal * sources[dusts].sum(axis=0), 0
    gains = random.normal(1, 0.03, (len(group.bands), 1)) ** np.array(
        [[band.gain is None] for band in group.bands]
    )
    rms = band_rows(problem.pixels, slice(0, group.pixel_count))[1] ** -0.5
    data = random.normal(
        gains * (signal + sky.matrix(vector).T @ sources) + 5 * rms.mean(axis=1, keepdims=True), rms
    )
    maps = {name: group.map(name) for name in group.map_info}
    tree = dustsep.fit_components(
        data, rms, group.bands, ["grid=coarse", "mask=sky99", "threads=1", BARE], maps=maps
    )
    return bool(tree["best/two_dusts_needed"])


def two_dust_verdicts():
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for kind, (has_two, seeds) in KINDS.items():
            right = sum(
                each == has_two for each in pool.map(partial(needs_two_dusts, kind), range(seeds))
            )
            yield f"{kind}, in 34 horns at nside 16: right verdicts", f"{right} of {seeds}"


def pysm():
    data, rms, truth = pysm_sky(data_folder(), 64, has_sync=False)
    refit = dustsep.fit_components(
        data, rms, bands(monopole=None), ["model=single", "grid=coarse"]
    )["single_dust/data"]
    is_bright = truth["DUST_I"] > np.median(truth["DUST_I"])
    found = [
        np.corrcoef(refit[k].values[is_bright], truth[f"DUST_{k.upper()}"][is_bright])[0, 1]
        for k in ("T", "beta")
    ]
    yield (
        "PySM's d1 in 10 bands: `/single_dust/data`'s correlation with T and β, on the brighter half",
        f"{found[0]:.4f} and {found[1]:.4f}",
    )
    data, rms, truth = pysm_sky(data_folder(), 64, has_sync=True)
    model = {
        "cmb": {"sed": "cmb"},
        "dust": {"sed": "mbb", "T": 19.6, "beta": 1.53, "fit": {"T": SMOOTH, "beta": SMOOTH}},
        "sync": {"sed": "powerlaw", "beta": -3, "reference_ghz": 30, "fit": {"beta": SMOOTH}},
    }
    tree = dustsep.fit_components(data, rms, bands(monopole=None), components=model)
    error = tree["maps/cmb"].values - truth["CMB"]
    pulls = (error - np.median(error)) / tree["maps/cmb_rms"].values
    yield (
        "With s1 added and three smooth indices: reduced χ², and the CMB's error over `cmb_rms`",
        f"{float(tree['best/chi2'] / tree['best/dof']):.3f} and {pulls.std():.2f}",
    )


def coverage():
    layouts = {
        "Patches with a Gaussian prior": {"nside": 2, "sigma": 0.15},
        "A smooth field": {"nside": 8} | SMOOTH,
    }
    for name, layout in layouts.items():
        shares = [
            " and ".join(f"{np.mean(pulls < level):.0%}" for level in (0.994, 1.96))
            for pulls in sync_pulls(layout, range(100, 160))
        ]
        yield (
            f"{name}, 60 skies: true β_s within the 68% and 95% intervals, below and above twice the noise",
            "; ".join(shares),
        )


BENCHMARKS = [two_dust_verdicts, pysm, coverage]
