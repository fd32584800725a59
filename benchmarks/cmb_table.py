"""Write the table of CMB spectra that `dustsep.physics.cmb_spectra` reads. It needs `camb`.

python benchmarks/cmb_table.py
"""

from pathlib import Path

import camb
import numpy as np

LMAX = 5000
TABLE = Path(__file__).parents[1] / "dustsep" / "physics" / "cmb_spectra.txt"
# Planck 2018 VI, Table 2: TT,TE,EE+lowE+lensing.
COSMOLOGY = {"H0": 67.36, "ombh2": 0.02237, "omch2": 0.12, "tau": 0.0544, "mnu": 0.06}
PRIMORDIAL = {"As": 2.1e-9, "ns": 0.9649, "r": 1, "nt": 0, "ntrun": 0, "pivot_tensor": 0.05}


def main() -> None:
    parameters = camb.set_params(
        **COSMOLOGY,
        **PRIMORDIAL,
        lmax=LMAX + 1000,
        lens_potential_accuracy=4,
        WantTensors=True,
        max_l_tensor=1500,
        max_eta_k_tensor=6000,
    )
    spectra = camb.get_results(parameters).get_cmb_power_spectra(lmax=LMAX, CMB_unit="muK")
    ell = np.r_[2:40, 40:200:4, 200:3000:10, 3000 : LMAX + 1 : 25]
    np.savetxt(
        TABLE,
        np.column_stack([ell, spectra["lensed_scalar"][ell], spectra["tensor"][ell]]),
        ["%d"] + 8 * ["%.5g"],
        header=f"Written by benchmarks/cmb_table.py with CAMB {camb.__version__}.\n"
        "l, then l(l+1)C_l/2pi in uK^2: lensed scalar TT EE BB TE, and tensor TT EE BB TE for r=1.",
    )


if __name__ == "__main__":
    main()
