"""Rewrite the tables of docs/performance.md. Given modules or functions, run only those."""

import importlib
import sys
from pathlib import Path

import scipy.linalg  # noqa: F401  # loads its BLAS, which must be there to be limited
from threadpoolctl import threadpool_limits

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
TABLES = {  # by the page's headings
    "The hot loops": ["components", "peers", "populations"],
    "Each feature through each interface": ["features"],
    "Other targets": ["start_up", "spectral", "multiband", "preparation", "native", "cluster"],
}


def rewrite(heading: str, lines: list[str]) -> None:
    """Replace the rows of the first table under a heading."""
    page = PAGE.read_text(encoding="utf-8")
    first = page.index("---|\n", page.index(f"## {heading}\n")) + len("---|\n")
    PAGE.write_text(
        page[:first] + "".join(lines) + page[page.index("\n\n", first - 1) + 1 :], encoding="utf-8"
    )


def main(chosen: list[str]) -> None:
    for heading, modules in TABLES.items():
        lines = []
        for name in modules:
            for benchmark in importlib.import_module(name).BENCHMARKS:
                if not chosen or name in chosen or benchmark.__name__ in chosen:
                    with threadpool_limits(1, "blas"):
                        for row in benchmark():
                            lines.append(f"| {' | '.join(row)} |\n")
                            print(lines[-1], end="", flush=True)
        if not chosen or set(modules) <= set(chosen):
            rewrite(heading, lines)


if __name__ == "__main__":
    main(sys.argv[1:])
