# One modified blackbody, at Planck's all-sky values.
kind: components
components:
  cmb: {sed: cmb}
  dust: {sed: mbb, T: 19.6, beta: 1.53}
