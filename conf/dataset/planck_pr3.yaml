# The mixture paper's §4 and §6: Planck 2018 frequency maps, SMICA and IRAS 100 µm.
# With Q and U, it has LFI too.
defaults:
  - parts/planck
  - _self_

nside: 64
stokes_variables:  # what the intensity alone has in place of the defaults below
  I: {fwhm_arcmin: 10, detectors: '', cmb_rms_qu: null}
variables:
  regress: hfi545
  maps: ${.irsa}release_3/all-sky-maps/maps/
  rimo: ${.irsa}release_3/ancillary-data/HFI_RIMO_R3.00.fits
  rimo_checksum: md5:32ac7c5e153264e5c83914ac3fe7da07
  sources: HFI_Mask_PointSrc_2048_R2.00.fits
  sources_checksum: md5:d26a34315fb8ca1df9014cddb2c7f40f
notes:
  - "Substituted: each map's II_COV for the mixture paper's FFP10 noise."
  - "Substituted: GAL040 and GAL060, less point sources, for LR40 and LR60."
source_masks:
  - {file: '${dataset.variables.sources}', hdu: SRC-INT, column: F100, url: '${dataset.variables.irsa}release_2/ancillary-data/masks/${.file}', checksum: '${dataset.variables.sources_checksum}'}
  - {file: '${dataset.variables.sources}', hdu: SRC-INT, column: F143}
  - {file: '${dataset.variables.sources}', hdu: SRC-INT, column: F217}
  - {file: '${dataset.variables.sources}', hdu: SRC-INT, column: F353}
  - {file: '${dataset.variables.sources}', hdu: SRC-INT, column: F545}
  - {file: '${dataset.variables.sources}', hdu: SRC-INT, column: F857}
bands:
  lfi030:
    map: {file: LFI_SkyMap_030-BPassCorrected_1024_R3.00_full.fits, url: '${dataset.variables.maps}${.file}'}
  lfi044:
    map: {file: LFI_SkyMap_044-BPassCorrected_1024_R3.00_full.fits, url: '${dataset.variables.maps}${.file}'}
  lfi070:
    map: {file: LFI_SkyMap_070-BPassCorrected_1024_R3.00_full.fits, url: '${dataset.variables.maps}${.file}'}
  hfi100:
    frequency_ghz: 100
    fwhm_arcmin: 9.659
    map: {file: HFI_SkyMap_100_2048_R3.01_full.fits, column: I_STOKES, url: '${dataset.variables.maps}${.file}'}
    noise: {file: '${..map.file}', column: II_COV, kind: variance}
    bandpass: {file: HFI_RIMO_R3.00.fits, hdu: BANDPASS_F100, url: '${dataset.variables.rimo}', checksum: '${dataset.variables.rimo_checksum}'}
  hfi143:
    frequency_ghz: 143
    fwhm_arcmin: 7.22
    map: {file: HFI_SkyMap_143_2048_R3.01_full.fits, column: I_STOKES, url: '${dataset.variables.maps}${.file}'}
    noise: {file: '${..map.file}', column: II_COV, kind: variance}
    bandpass: {file: HFI_RIMO_R3.00.fits, hdu: BANDPASS_F143}
  hfi217:
    frequency_ghz: 217
    fwhm_arcmin: 4.9
    map: {file: HFI_SkyMap_217_2048_R3.01_full.fits, column: I_STOKES, url: '${dataset.variables.maps}${.file}'}
    noise: {file: '${..map.file}', column: II_COV, kind: variance}
    bandpass: {file: HFI_RIMO_R3.00.fits, hdu: BANDPASS_F217}
  hfi353:
    frequency_ghz: 353
    fwhm_arcmin: 4.916
    map:  # Planck advises the polarisation-sensitive bolometers alone for Q and U
      file: HFI_SkyMap_353${oc.select:dataset.stokes_variables.${oc.select:dataset.stokes,I}.detectors,-psb}_2048_R3.01_full.fits
      column: I_STOKES
      url: ${dataset.variables.maps}${.file}
    noise: {file: '${..map.file}', column: II_COV, kind: variance}
    bandpass: {file: HFI_RIMO_R3.00.fits, hdu: BANDPASS_F353}
  hfi545:
    used_in: [I, IQU]
    frequency_ghz: 545
    fwhm_arcmin: 4.675
    map: {file: HFI_SkyMap_545_2048_R3.01_full.fits, column: I_STOKES, url: '${dataset.variables.maps}${.file}'}
    noise: {file: '${..map.file}', column: II_COV, kind: variance, scale: 1.5}
    bandpass: {file: HFI_RIMO_R3.00.fits, hdu: BANDPASS_F545}
  hfi857:
    used_in: [I, IQU]
    frequency_ghz: 857
    fwhm_arcmin: 4.216
    map: {file: HFI_SkyMap_857_2048_R3.01_full.fits, column: I_STOKES, url: '${dataset.variables.maps}${.file}'}
    noise: {file: '${..map.file}', column: II_COV, kind: variance, scale: 1.5}
    bandpass: {file: HFI_RIMO_R3.00.fits, hdu: BANDPASS_F857}
  iras100:
    used_in: [I, IQU]
    frequency_ghz: 2998
    fwhm_arcmin: 4.3
    apodise_arcmin: 225
    map:
      file: ISSA_B4H0_healpix_ns1024.fits
      url: ${dataset.variables.lambda}foregrounds/iras_issa/${.file}
      column: 0
      missing: -32768
      unit: MJy/sr
      frame: galactic
    noise: {rms: 0.105, at_nside: 128}
    bandpass: {file: iras100_bandpass.txt, optional: true}
maps:
  cmb:
    file: COM_CMB_IQU-smica_2048_R3.00_full.fits
    url: ${dataset.variables.maps}component-maps/cmb/${.file}
    column: I_STOKES_INP
    fwhm_arcmin: 5
    noise: {rms: 2.1e-6, rms_qu: '${oc.select:dataset.stokes_variables.${oc.select:dataset.stokes,I}.cmb_rms_qu,1.0e-6}', at_nside: 64}
  extinction:
    used_in: [I, IQU]
    file: COM_CompMap_Dust-DL07-AvMaps_2048_R2.00.fits
    url: ${dataset.variables.pla}${.file}
    column: AV_RQ
    frame: galactic
    optional: true
