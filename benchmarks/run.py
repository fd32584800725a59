"""Rewrite the table of docs/performance.md, or print the rows of the benchmarks that are named."""

import importlib
import sys
from pathlib import Path

import scipy.linalg  # noqa: F401  # loads its BLAS, which must be there to be limited
from threadpoolctl import threadpool_limits

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
MODULES = ["components", "spectral", "populations", "multiband", "preparation", "native", "cluster"]


def main(chosen: list[str]) -> None:
    lines = []
    for name in MODULES:
        for benchmark in importlib.import_module(name).BENCHMARKS:
            if not chosen or name in chosen or benchmark.__name__ in chosen:
                with threadpool_limits(1, "blas"):
                    for row in benchmark():
                        lines.append(f"| {row.what} | {row.measured} | {row.target} |\n")
                        print(lines[-1], end="", flush=True)
    if not chosen:
        head, rule, rest = PAGE.read_text(encoding="utf-8").partition("|---|---|---|\n")
        PAGE.write_text(
            head + rule + "".join(lines) + rest[rest.index("\n\n") + 1 :], encoding="utf-8"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
