"""A component fit whose spectra vary over the sky, from its settings to its result."""
