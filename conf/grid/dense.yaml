# For model=hotcold, the four planes and two lines of the hot/cold paper's Figures 2 and 3.
around_model:
  plane_points: 21
  line_points: 21
  T_fraction: 0.3
  beta_offset: 0.3
  scale_fraction: 0.5
scans: {}
