"""The time and memory of a fit with a T and a β in every pixel."""

import tempfile

from cluster import watched
from harness import Row


def every_pixel():
    for nside in (16, 128, 256, 512):
        with tempfile.TemporaryDirectory() as folder:
            job = [
                "model=single",
                "dataset=sim_populations",
                f"dataset.nside={nside}",
                "mask=sky99",
            ]
            job += [
                f"model.components.dust.fit.{key}={{nside:{nside},sigma:{sigma}}}"
                for key, sigma in (("T", 4), ("beta", 0.3))
            ]
            job += [f"output={folder}/run", f"cache_dir={folder}"]
            watched("task=prepare", *job)
            seconds, memory = watched(*job)
        if nside > 16:  # that one fills the compile cache
            yield Row(
                f"T and β in every pixel of 7 bands at nside {nside}, two ranks, with maps and report",
                f"{seconds:.0f} s; {seconds / (12 * nside**2) * 1e6:.0f} µs a pixel; {memory:.2f} GB a rank",
                "linear; under 2 GB",
            )


BENCHMARKS = [every_pixel]
