# The hot/cold paper's §4.2, automatic.
refine:
  parameters: null  # all of the dust's
  wide_points: 6
  max_rounds: 8
  dense: {plane_points: 15, line_points: 15, T_fraction: 0.3, beta_offset: 0.3, scale_fraction: 0.5}
scans: {}
