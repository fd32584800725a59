"""How right the mixture is in Q and U.

python benchmarks/polarised_mixture.py
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np

import dustsep

sys.path.append(str(Path(__file__).parents[1] / "tests"))
sys.path.append(str(Path(__file__).parents[1] / "tests/populations"))
from polarised_skies import BETAS, pair_of, sky_of, slope_of

NSIDE, SEEDS = 16, 10
SKIES = [("one", 0.05), ("one", 1.0), ("smooth", 0.02), ("smooth", 0.1)]
SKIES += [("two", 0.05), ("two", 0.1), ("two", 0.2)]


def row(kind, rms):
    found, errors, pulls, right = Counter(), [], [], []
    for seed in range(SEEDS):
        sky = sky_of(kind, seed, NSIDE)
        arguments = pair_of(sky, rms, rms, seed) | {"ordering": "nested", "seed": seed}
        fits = [dustsep.fit_mixture(**arguments, spatial=False)]
        found[int(fits[0]["populations_found"])] += 1
        if kind == "two":
            fits.append(dustsep.fit_mixture(**arguments, fit_rival=False, chains=2, draws=500))
            is_faint = (size := np.hypot(*sky.dust)) < np.median(size)
            labels = [fit["probability"].values[-1] > 0.5 for fit in fits]
            right.append([(each == sky.label)[is_faint].mean() for each in labels])
            truth = slope_of(217, np.array(BETAS))
        else:
            truth = slope_of(217, sky.beta).mean()
            if fits[0].sizes["population"] > 1:
                fits.append(dustsep.fit_mixture(**arguments, populations=1))
        slope = fits[-1]["posterior/slope"].values
        errors.append(slope.mean(axis=(0, 1)) / truth - 1)
        pulls.append(errors[-1] * truth / slope.std(axis=(0, 1)))
    bias = 100 * np.mean(errors, axis=1)
    return [
        f"`{kind}`",
        f"{1 / rms:.2g}",
        *(str(found[count]) for count in (1, 0, 2)),
        f"{bias.mean():+.2f} ± {bias.std(ddof=1) / SEEDS**0.5:.2f}%",
        f"{np.sqrt(np.mean(np.square(pulls))):.1f}",
        " → ".join(f"{share:.0%}" for share in np.mean(right, axis=0)) if right else "",
    ]


if __name__ == "__main__":
    for sky in SKIES:
        print(f"| {' | '.join(row(*sky))} |", flush=True)
