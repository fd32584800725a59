"""Whether the quoted errors hold: default fits of simulated skies that break the model's assumptions."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from harness import configured

import dustsep
from dustsep.simulate.skies import observation_of

FAULTS = {
    "None": {},
    "All ten parameters off by 3%": {"parameter_scatter": 0.03},
    "A template's scale off by 10%": {"template_scale": 0.1},
    "Bandpasses off by 0.3%": {"bandpass_shift": 0.003},
    "Bandpasses off by 0.03%": {"bandpass_shift": 0.0003},
    "The CIB left in": {"cib": 1},
    "1/f noise, with its knee at ℓ = 10": {"noise_knee": 10},
    "A template wrong by 10% rms": {"template_error": 0.1},
}
FAULTS["All at once"] = {
    key: value for each in reversed(FAULTS.values()) for key, value in each.items()
}
CLEAN_SEEDS, FAULTY_SEEDS = 64, 10
MAPS = ("cmb", "cold", "hot")
MEDIAN_OVER_RMS = 0.6745  # of a Gaussian error's size


def one_sky(job):
    """The parameters' and gains' errors, their quoted errors, and two measures of the maps' errors."""
    faults, has_firas, seed = job
    overrides = [f"dataset.faults.{key}={value}" for key, value in faults.items()]
    overrides += ["dataset.nside=16", f"dataset.use_low_resolution={has_firas}", f"seed={seed}"]
    with tempfile.TemporaryDirectory() as folder:
        places = [f"output={folder}/run", f"cache_dir={folder}", "report=false", "threads=1"]
        tree = dustsep.run(overrides + places, quiet=True)
        truth, best = observation_of(configured(*overrides)[0].dataset), tree["best"].to_dataset()
        quoted = best["parameter_error"].to_series()
        names = [name for name in quoted.index if not name.startswith("freefree")]
        bands = [name for name, band in truth.settings.bands.items() if band.gain == "fit"]
        errors = [best[name].item() - truth.true_parameters()[name] for name in names]
        errors += [
            best["gain"].sel(band=name).item() - truth.settings.bands[name].true_gain
            for name in bands
        ]
        ratios = [
            np.abs(tree["maps"][name].values - truth.sky[name]) / tree["maps"][f"{name}_rms"].values
            for name in MAPS
        ]
        return (
            errors,
            [*quoted[names], *best["gain_error"].sel(band=bands).values],
            np.median(ratios, axis=1),
            np.mean(np.less(ratios, 2), axis=1),
        )


def row(name, firas, skies, is_one_kind=True):
    errors, quoted, maps, covered = map(np.array, zip(*skies, strict=True))
    excess = np.median(quoted, axis=0) / np.sqrt((errors**2).mean(axis=0))
    return (
        name,
        firas,
        str(len(skies)),
        f"{(np.abs(errors) < 2 * quoted).mean():.1%}",
        f"{np.median(excess):.1f} ({excess.max():.1f})" if is_one_kind else "",
        ", ".join(f"{each:.2f}" for each in np.median(maps, axis=0) / MEDIAN_OVER_RMS),
        ", ".join(f"{each:.0%}" for each in covered.mean(axis=0)),
    )


def errors_on_faulty_skies():
    first, clean, faulty = 0, [], {"yes": [], "no": []}
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for name, faults in FAULTS.items():
            for firas in faulty:
                seeds = range(first, first := first + (FAULTY_SEEDS if faults else CLEAN_SEEDS))
                skies = list(pool.map(one_sky, [(faults, firas == "yes", seed) for seed in seeds]))
                (faulty[firas] if faults else clean).extend(skies)
                yield row(name, firas, skies)
    for firas, skies in faulty.items():
        yield row("**Every faulty sky**", firas, skies, is_one_kind=False)
    yield row("**Every sky**", "", clean + faulty["yes"] + faulty["no"], is_one_kind=False)


BENCHMARKS = [errors_on_faulty_skies]
