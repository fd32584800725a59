"""How often the verdict is right, on skies with one population and with several.

DUSTSEP_TEST_DATA names the test data, beside which `cases/population_skies.py` lies.
"""

import os
import runpy
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import healpy
import numpy as np

import dustsep

SEEDS, NSIDE = range(10), 32
QUIET = ("report=false", "threads=1")
MODELS = (("model=mixture", "model.pairs=[[b857,b353]]", "model.compare=[]"), ("model=multiband",))
# Kinds of sky that the verdict was not designed on, with their numbers of populations.
OTHER_KINDS = {
    "plateau": 1,
    "steep": 1,
    "hemispheres": 1,
    "stars": 1,
    "sources": 1,
    "stripes": 1,
    "dipole": 1,
    "two_warm": 2,
    "two_rare": 2,
    "two_speckled": 2,
    "three": 3,
}


@cache
def cases():
    script = Path(os.environ["DUSTSEP_TEST_DATA"]).parent / "cases/population_skies.py"
    return runpy.run_path(str(script))


def other_sky(kind, seed):
    random, dust = np.random.default_rng([seed, 1]), cases()["brightness"](NSIDE)
    directions = np.array(healpy.pix2vec(NSIDE, np.arange(len(dust)), nest=True))
    axis = random.normal(size=3)
    along = axis @ directions / np.linalg.norm(axis)
    temperature, beta = random.normal([[19.6], [1.55]], [[0.3], [0.03]], (2, len(dust)))
    patches, extra, power = cases()["field"](random, NSIDE, -2.4), 0 * dust, 0.0
    match kind:
        case "plateau":
            beta = random.uniform(1.45, 1.65, len(dust))
        case "steep":
            beta += 0.08 * cases()["field"](random, NSIDE, -4.0)
        case "hemispheres":
            temperature += 1.5 * along
        case "stars":
            stars = directions[:, random.choice(len(dust), 40)]
            heating = 0.01 / (0.005 + 1 - stars.T @ directions)
            temperature *= (1 + heating.sum(axis=0) / 4) ** (1 / 5.5)
        case "sources":
            extra = 0.003 * random.pareto(1.5, len(dust)) * (random.random(len(dust)) < 0.03)
        case "stripes":
            rings = healpy.Rotator(coord="GE")(directions)
            extra = random.normal(0, 0.003, 120)[(np.arctan2(*rings[:2]) / np.pi * 60).astype(int)]
        case "dipole":
            extra, power = 0.004 * along, 1.0
        case "two_warm":
            temperature += 3.5 * (patches > 0.5)
        case "two_rare":
            beta -= 0.18 * (patches > 1.3)
        case "two_speckled":
            beta -= 0.15 * (random.random(len(dust)) < 0.3)
        case "three":
            beta -= 0.17 * np.digitize(patches, [-0.4, 0.5])
    return {
        ghz: random.normal(dust * cases()["spectrum"](ghz, temperature, beta), rms)
        + extra * (min(ghz, 353) / 353) ** power
        for ghz, rms in cases()["noise"](kind, NSIDE).items()
    }


def verdicts_of(job):
    """The populations found in a pair and in all bands, on one sky."""
    kind, seed, most = job
    with tempfile.TemporaryDirectory() as folder:
        maps = other_sky(kind, seed) if kind in OTHER_KINDS else cases()["make"](kind, seed)
        cases()["write"](kind, maps, Path(folder))
        common = ["dataset=sky", "model.subtract_cmb=false", f"model.populations={most}", *QUIET]
        trees = [
            dustsep.run(
                [*model, *common, f"cache_dir={folder}/cache", f"output={folder}/{index}"],
                config_dir=f"{folder}/conf",
                quiet=True,
            )
            for index, model in enumerate(MODELS)
        ]
        nodes = trees[0]["mixture/b857_x_b353"], trees[1]["multiband"]
        return [int(node["populations_found"]) for node in nodes]


def verdicts():
    kinds = dict.fromkeys(cases()["ONE"], 1) | dict.fromkeys(cases()["TWO"], 2) | OTHER_KINDS
    rows = [(kind, true, max(true, 2)) for kind, true in kinds.items()] + [("two", 2, 3)]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for kind, true, most in rows:
            cells = []
            for found in zip(
                *pool.map(verdicts_of, [(kind, seed, most) for seed in SEEDS]), strict=True
            ):
                counts = Counter(found)
                several = ", ".join(f"{counts[k]} as {k}" for k in (2, 3) if counts[k]) or "0"
                cells += [str(counts[1]), str(counts[0]), several]
            mark = " (K = 3)" * (most == 3) + " *" * (kind in OTHER_KINDS)
            yield f"`{kind}`{mark}", str(true), *cells


BENCHMARKS = [verdicts]
