"""Take the CMB and the calibration off the bands without a component fit."""
