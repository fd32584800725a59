# @package dataset
# What both Planck presets share: the archives, LFI, the templates and H I.
root: ${downloads:${cache_dir}}
fwhm_arcmin: ${oc.select:dataset.stokes_variables.${oc.select:dataset.stokes,I}.fwhm_arcmin,33}  # with Q and U, just above LFI's widest
variables:
  irsa: https://irsa.ipac.caltech.edu/data/Planck/
  pla: https://pla.esac.esa.int/pla/aio/product-action?MAP.MAP_ID=
  lambda: https://lambda.gsfc.nasa.gov/data/
  zenodo: https://zenodo.org/records/8187943/files/
  masks_checksum: md5:b4a81e555055fe8cca607f078b6dab99
  edenhofer_checksum: md5:10c823a5fcf81b47b6e15530bcdf54dc
  regress: ???  # the 545 GHz band that sets the dust templates' factors
galactic_masks:
  file: HFI_Mask_GalPlane-apo0_2048_R2.00.fits
  url: ${dataset.variables.irsa}release_2/ancillary-data/masks/${.file}
  checksum: ${dataset.variables.masks_checksum}
bands:  # each preset names their maps
  lfi030:
    used_in: [QU, IQU]
    frequency_ghz: 28.4
    fwhm_arcmin: 32.29
    noise: {file: '${..map.file}', kind: variance}
    bandpass:
      file: LFI_RIMO_R3.31.fits
      hdu: BANDPASS_030
      unit: GHz
      convention: rayleigh_jeans
      url: ${dataset.variables.irsa}release_3/ancillary-data/${.file}
      checksum: md5:e21e3afd705fc7676b103c838dd22e70
  lfi044:
    used_in: [QU, IQU]
    frequency_ghz: 44.1
    fwhm_arcmin: 27.0
    noise: {file: '${..map.file}', kind: variance}
    bandpass:
      file: LFI_RIMO_R3.31.fits
      hdu: BANDPASS_044
      unit: GHz
      convention: rayleigh_jeans
  lfi070:
    used_in: [QU, IQU]
    frequency_ghz: 70.4
    fwhm_arcmin: 13.21
    noise: {file: '${..map.file}', kind: variance}
    bandpass:
      file: LFI_RIMO_R3.31.fits
      hdu: BANDPASS_070
      unit: GHz
      convention: rayleigh_jeans
maps:
  hi:
    file: NHI_HPX.fits
    url: ${dataset.variables.lambda}foregrounds/HI4PI/${.file}
    column: NHI
    ordering: ring
    frame: galactic
    factor: 1.0e-20
    fwhm_arcmin: 16.2
    optional: true
  near:
    used_in: [I, IQU]
    file: mean_and_std_healpix.fits
    url: ${dataset.variables.zenodo}${.file}
    checksum: ${dataset.variables.edenhofer_checksum}
    format: edenhofer
    frame: galactic
    factor: {regress: '${dataset.variables.regress}', beside: [hi, halpha]}
    optional: true
  halpha:
    used_in: [I, IQU]
    file: lambda_WHAM_1_256.fits
    url: ${dataset.variables.lambda}foregrounds/wham/${.file}
    column: UNKNOWN1
    frame: galactic
    fwhm_arcmin: 60
    factor: {regress: '${dataset.variables.regress}', beside: [hi, near]}
    optional: true
    note: the hot/cold paper's own factor is not published, and is negative.
  freefree:  # BeyondPlanck's, in µK_RJ at 100 GHz
    used_in: [I, IQU]
    file: freefree_100GHz.fits
    otherwise:
      file: ${dataset.maps.halpha.file}
      column: UNKNOWN1
      frame: galactic
      fwhm_arcmin: 60
      factor: 0.55  # µK_RJ at 100 GHz for 1 R, at 7000 K
      optional: true
      note: it is scaled from Hα, which dust hides, so it is too faint in the Galactic plane.
