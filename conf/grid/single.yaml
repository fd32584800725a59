# The model's own parameters, and no scans.
scans: {}
