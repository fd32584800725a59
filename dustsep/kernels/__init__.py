"""Provide what every Numba kernel needs: compile options, the disk cache and SIMD lanes."""
