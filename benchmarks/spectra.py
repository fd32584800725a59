"""How right the angular spectra are. NAMASTER_PYTHON names an interpreter that has pymaster."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import healpy
import numpy as np
from harness import Row

from dustsep.physics.cmb_spectra import cmb_spectra
from dustsep.products.spectra.estimator import SpectrumEstimator

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from spectra_skies import Sky, gaussian_sky

NAMASTER = """
import sys, numpy as np, pymaster as nmt
given = np.load(sys.argv[1])
weights, maps, edges, beam = (given[key] for key in ("weights", "maps", "edges", "beam"))
bins, found = nmt.NmtBin.from_edges(edges[:-1], edges[1:]), []
exact = {"n_iter_mask": 0, "lmax_mask": 2 * len(beam) - 2}
for options in (exact, {"purify_b": True}):
    field = nmt.NmtField(weights, maps[1:].copy(), beam=beam, n_iter=0, **options)
    found.append(nmt.compute_full_master(field, field, bins)[[0, 3]])
field = nmt.NmtField(weights, maps[:1].copy(), beam=beam, n_iter=0, **exact)
np.save(sys.argv[2], np.vstack([nmt.compute_full_master(field, field, bins), *found]))
"""


def gal060(nside: int) -> np.ndarray:
    path = Path(os.environ["DUSTSEP_TEST_DATA"], "observed/GAL_PlanckMasks_64.fits")
    return healpy.read_map(path, ["GAL060"], nest=True).reshape(12 * nside**2, -1).all(axis=1)


def against_namaster():
    nside, lmax = 64, 191
    mask, beam = gal060(nside), healpy.gauss_beam(np.radians(1), lmax)
    maps = gaussian_sky(cmb_spectra(lmax, r=0.01), nside, np.random.default_rng(0), beam) * mask
    plain, pure = (
        SpectrumEstimator(mask, "IQU", beam, lmax=lmax, purify=purify, filtered_lmax=0)
        for purify in (False, True)
    )
    maps[0] -= np.average(maps[0], weights=plain.weights)
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/given.npz", f"{folder}/found.npy"]
        weights, ring = (healpy.reorder(each, n2r=True) for each in (plain.weights, maps))
        np.savez(files[0], weights=weights, maps=ring, edges=plain.edges, beam=beam)
        python = os.environ.get("NAMASTER_PYTHON", sys.executable)
        subprocess.run([python, "-c", NAMASTER, *files], check=True)
        theirs = np.load(files[1])
    ours = [each.spectra(each.transform(maps))[:3] for each in (plain, pure)]
    differences = np.abs(np.vstack([ours[0], ours[1][1:]]) / theirs - 1)
    names = ("TT", "EE", "BB", "EE beside pure B", "pure BB")
    for name, own in zip(names, differences, strict=True):
        ranges = ((2, 12), (13, 100), (101, 128), (129, 191))
        largest = [own[(plain.ell >= low) & (plain.ell <= high)].max() for low, high in ranges]
        what = f"{name}: largest relative difference from NaMaster at ℓ = 2–12, –100, –128, –191"
        yield Row(what, ", ".join(f"{each:.1g}" for each in largest), "")


def largest_scales():
    """On GAL060 at nside 32, with white noise of 6 µK′ and no foregrounds."""
    theory, random = cmb_spectra(95), np.random.default_rng(0)
    tensor = cmb_spectra(95, r=1)["BB"] - theory["BB"]
    noisy = {mode: theory[mode] + 3e-6 for mode in ("EE", "BB")}
    skies, only_e = (
        np.array([gaussian_sky(each, 32, random)[1:] for _ in range(count)])
        for each, count in ((noisy, 300), ({"EE": theory["EE"]}, 50))
    )
    kinds = {"plain": {"purify": False}, "pure": {"filtered_lmax": 0}, "pure and filtered": {}}
    for name, options in kinds.items():
        estimator = SpectrumEstimator(gal060(32), "QU", **options)
        low = estimator.ell < 13
        bb, leak = (estimator.spectra(estimator.transform(each))[:, 1] for each in (skies, only_e))
        slope = estimator.binned({"BB": tensor})[1, low]
        sigma = (slope @ np.linalg.solve(np.cov(bb[:, low].T), slope)) ** -0.5
        rms = np.sqrt((leak**2).mean(axis=0)) / estimator.binned(theory | {"EE": ()})[1]
        what = f"B modes {name}: σ(r) from ℓ = 2–12; rms BB of E alone, over lensing, at ℓ = 2–3 and 13–16"
        yield Row(what, f"{sigma:.1e}; {rms[0]:.2g} and {rms[low.sum()]:.2g}", "")


def honest_errors(runs: int = 12):
    skies = {
        "I, Q and U, with β fitted": Sky("IQU", has_splits=True),
        "Q and U of noise alone, smoothed and averaged": Sky(
            "QU", native=32, beams=(500, 300, 200, 100, 100), signal=0
        ),
    }
    for name, sky in skies.items():
        estimator, pulls = sky.estimator(), {}
        for seed in range(runs):
            with tempfile.TemporaryDirectory() as folder:
                spectra = sky.run(Path(folder), seed)["spectra"].load()
            cmb, dust, truth = spectra["cmb"], spectra["dust"], sky.true_spectra(estimator, seed)
            found = {
                "CMB on its sky": (cmb.cl - truth[0]) / cmb.cl_rms_this_sky,
                "dust": (dust.cl - truth[1]) / dust.cl_rms,
            }
            if sky.signal:
                found["CMB against ΛCDM"] = (
                    cmb.cl - estimator.binned(cmb_spectra(47))
                ) / cmb.cl_rms
                found["dust from splits"] = (dust.cross_cl - truth[1]) / dust.cross_cl_rms
            for key, own in found.items():
                pulls.setdefault(key, []).append(own.values)
        for key, own in pulls.items():
            measured = f"{np.mean(own):+.2f} ± {np.std(own):.2f}"
            yield Row(f"{name}, {runs} runs: error over rms, {key}", measured, "0 ± 1")


BENCHMARKS = [against_namaster, largest_scales, honest_errors]

if __name__ == "__main__":
    for benchmark in BENCHMARKS:
        for row in (
            benchmark() if benchmark.__name__ in (sys.argv[1:] or [benchmark.__name__]) else ()
        ):
            print(f"| {' | '.join(row)} |", flush=True)
