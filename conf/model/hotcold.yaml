# Eq. 2 of the hot/cold paper, at the values of its Table 1.
kind: components
components:
  cmb: {sed: cmb}
  cold: {sed: mbb, T: 11, beta: 1.85}
  hot: {sed: mbb, T: 30, beta: 1.75}
  near: {sed: mbb, T: 18, beta: 1.7, template: near, scale: 1}
  halpha: {sed: mbb, T: 17.8, beta: 2.62, template: halpha, scale: 1}
  freefree: {sed: freefree, T: 7000, template: freefree}
  co10: {sed: line, frequency_ghz: 115.2712018}
  co21: {sed: line, frequency_ghz: 230.538}
  co32: {sed: line, frequency_ghz: 345.7959899}
