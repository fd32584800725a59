"""Units, bandpasses, emission laws and the mixing matrix."""
