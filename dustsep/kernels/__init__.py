"""What every Numba kernel stands on: compile options, the cache and SIMD lanes."""
