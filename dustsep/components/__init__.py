"""The component fit: pixel pass, moments, calibration, draws and statistics."""
