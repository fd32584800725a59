# A (T, beta) plane for each dust component and a line for each dust template's scale, centred on
# the model's values. `--cfg job` shows the scans that this makes.
around_model:
  plane_points: 5
  line_points: 5
  T_fraction: 0.2
  beta_offset: 0.2
  scale_fraction: 0.2
scans: {}
