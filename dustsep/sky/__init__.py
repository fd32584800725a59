"""HEALPix files, masks, resampling and the prepared dataset."""
