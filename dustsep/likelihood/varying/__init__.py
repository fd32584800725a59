"""χ² and its derivatives where each pixel has a mixing matrix of its own."""
