"""How often the intervals of the simulated sky's slopes hold the truth."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from harness import configured
from verdicts import QUIET

import dustsep
from dustsep.model.laws import Dust
from dustsep.workflows.preparation import prepare


def slope_ranks(seed):
    """For each pair and population of the simulated sky, the share of draws below the truth."""
    with tempfile.TemporaryDirectory() as folder:
        job = [
            "model=mixture",
            "model.compare=[]",
            "model.spectra=null",
            "sampler.draws=400",
            f"seed={seed}",
            *QUIET,
        ]
        job.append(f"cache_dir={folder}/cache")
        tree, (config, context) = (
            dustsep.run([*job, f"output={folder}/run"], quiet=True),
            configured(*job),
        )
        bands = {f"ghz{b.frequency_ghz:.0f}": b for b in prepare(config, context).main.bands}
        ranks = np.full((len(config.model.pairs), 2), np.nan)
        for row, pair in zip(ranks, config.model.pairs, strict=True):
            slopes = tree[f"mixture/{'_x_'.join(pair)}/posterior/slope"].values
            for index, truth in enumerate(config.dataset.truth.populations.values()):
                spectrum = Dust(T=truth.T, beta=truth.beta).spectrum
                x, y = (
                    bands[n].response(spectrum) * bands[n].conversion(bands[n].unit, "MJy/sr")
                    for n in pair
                )
                row[index] = np.mean(slopes[..., min(index, slopes.shape[2] - 1)] < y / x)
        return config.model.pairs, ranks


def slope_coverage():
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        (pairs, *_), ranks = zip(*pool.map(slope_ranks, range(40)), strict=True)
    distance = np.abs(2 * np.array(ranks) - 1)
    rows = {" × ".join(pair): distance[:, index] for index, pair in enumerate(pairs)}
    for name, own in (rows | {"All": distance}).items():
        yield name, *(f"{np.mean(own < level):.0%}" for level in (0.68, 0.95))


BENCHMARKS = [slope_coverage]
