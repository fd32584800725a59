"""One mixture over all bands at once: each population is a line in band space."""
