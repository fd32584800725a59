"""Print the figures of docs/performance.md: python benchmarks/run.py [benchmark ...]"""

import importlib
import sys

import scipy.linalg  # noqa: F401  # loads its BLAS, which must be there to be limited
from threadpoolctl import threadpool_limits

MODULES = ["components", "spectral", "populations", "multiband", "preparation", "native", "cluster"]


def main(chosen: list[str]) -> None:
    print("| Measure | Result | Target |\n|---|---|---|")
    for name in MODULES:
        for benchmark in importlib.import_module(name).BENCHMARKS:
            if not chosen or name in chosen or benchmark.__name__ in chosen:
                with threadpool_limits(1, "blas"):
                    for row in benchmark():
                        print(f"| {row.what} | {row.measured} | {row.target} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
