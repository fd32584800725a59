"""Read HEALPix files, mask and resample them, and keep them as a prepared dataset."""
