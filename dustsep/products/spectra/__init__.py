"""Angular power spectra of maps on a mask."""
