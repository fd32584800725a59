"""χ², its gradient and its curvature, with the amplitudes at their best fit."""
