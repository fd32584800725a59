"""Rewrite the measured tables in docs/. Given modules or functions, run only those."""

import importlib
import sys
from pathlib import Path

import scipy.linalg  # noqa: F401  # loads its BLAS, which must be there to be limited
from threadpoolctl import threadpool_limits

DOCS = Path(__file__).parents[1] / "docs"
TABLES = {  # by page and heading
    ("performance.md", "The hot loops"): ["widths", "components", "peers", "populations"],
    ("performance.md", "Indices by patch"): ["patches"],
    ("performance.md", "Each feature through each interface"): ["features"],
    ("errors.md", "How well they hold"): ["accuracy"],
    ("varying.md", "How well it works"): ["varying"],
    ("polarisation.md", "How clean the CMB is"): ["b_mode_errors"],
    ("polarisation.md", "How well r is found"): ["r_recovery"],
    ("spectra.md", "How well it works"): ["spectra"],
    ("populations.md", "How often the verdict is right"): ["verdicts"],
    ("populations.md", "How often the slopes' intervals hold"): ["slope_coverage"],
    ("performance.md", "Other targets"): [
        "start_up",
        "spectral",
        "spatial",
        "varying_speed",
        "preparation",
        "native",
        "cluster",
    ],
}


def rewrite(path: Path, heading: str, lines: list[str]) -> None:
    """Replace the rows of the first table under a heading."""
    page = path.read_text(encoding="utf-8")
    first = page.index("---|\n", page.index(f"## {heading}\n")) + len("---|\n")
    path.write_text(
        page[:first] + "".join(lines) + page[page.index("\n\n", first - 1) + 1 :], encoding="utf-8"
    )


def main(chosen: list[str]) -> None:
    for (page, heading), modules in TABLES.items():
        lines = []
        for name in modules:
            for benchmark in importlib.import_module(name).BENCHMARKS:
                if not chosen or name in chosen or benchmark.__name__ in chosen:
                    with threadpool_limits(1, "blas"):
                        for row in benchmark():
                            lines.append(f"| {' | '.join(row)} |\n")
                            print(lines[-1], end="", flush=True)
        if not chosen or set(modules) <= set(chosen):
            rewrite(DOCS / page, heading, lines)


if __name__ == "__main__":
    main(sys.argv[1:])
