"""Define the CODATA 2018 constants, the CMB's temperature and the Sun's motion, in SI units."""

PLANCK = 6.62607015e-34
BOLTZMANN = 1.380649e-23
LIGHT_SPEED = 299792458.0
KELVIN_PER_GHZ = PLANCK * 1e9 / BOLTZMANN  # hν / k at 1 GHz

CMB_TEMPERATURE = 2.7255  # K
SOLAR_SPEED = 369.82e3  # m/s, relative to the CMB
SOLAR_APEX_DEG = (264.021, 48.253)  # Galactic longitude and latitude
