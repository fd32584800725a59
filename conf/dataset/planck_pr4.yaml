# The hot/cold paper's 34 horns of Planck PR4 with its Tables 2 and 3, and six FIRAS channels.
# The horn maps are yours to bring; `variables` has their name patterns.
# They have no Q and U, so with those the frequency maps stand in their place up to 353 GHz.
defaults:
  - parts/planck
  - _self_

nside: ${oc.select:dataset.stokes_variables.${oc.select:dataset.stokes,I}.nside,64}
stokes_variables:  # what the intensity alone has in place of the defaults
  I: {nside: 1024, fwhm_arcmin: 10}
solar_dipole: true
kinematic_quadrupole: true
variables:
  regress: hfi545_1
  map: npipe6v20_{horn}_bmap_n{nside}_uK.fits
  rms: npipe6v20_{horn}_rms_n{nside}_uK.fits
  unit: uK_CMB
  frame: galactic
  zodiacal_light: planck  # null if the horn maps have had it removed
  pla_documents: https://pla.esac.esa.int/pla/aio/product-action?DOCUMENT.DOCUMENT_ID=
  rimo: HFI_RIMO_R4.00.fits
  spectra: firas_hpx_destriped_sky_spectra_high_v2.fits
  c_vector: firas_hpx_c_vector_high_v2.fits
notes:
  - "Substituted: CO responses from the bandpasses, where no `co_response` gives the paper's PR4 ratios."
bands:
  lfi030:
    map: {file: LFI_SkyMap_030-BPassCorrected_1024_R4.00_full.fits, url: '${dataset.variables.pla}${.file}'}
  lfi044:
    map: {file: LFI_SkyMap_044-BPassCorrected_1024_R4.00_full.fits, url: '${dataset.variables.pla}${.file}'}
  lfi070:
    map: {file: LFI_SkyMap_070-BPassCorrected_1024_R4.00_full.fits, url: '${dataset.variables.pla}${.file}'}
  hfi100:
    used_in: [QU, IQU]
    frequency_ghz: 100
    fwhm_arcmin: 9.659
    map: {file: HFI_SkyMap_100-BPassCorrected_2048_R4.00_full.fits, url: '${dataset.variables.pla}${.file}'}
    noise: {file: '${..map.file}', kind: variance}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_F100, url: '${dataset.variables.pla_documents}${.file}'}
    subtract: [zodi100]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi143:
    used_in: [QU, IQU]
    frequency_ghz: 143
    fwhm_arcmin: 7.22
    map: {file: HFI_SkyMap_143-BPassCorrected_2048_R4.00_full.fits, url: '${dataset.variables.pla}${.file}'}
    noise: {file: '${..map.file}', kind: variance}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_F143}
    subtract: [zodi143]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi217:
    used_in: [QU, IQU]
    frequency_ghz: 217
    fwhm_arcmin: 4.9
    map: {file: HFI_SkyMap_217-BPassCorrected_2048_R4.00_full.fits, url: '${dataset.variables.pla}${.file}'}
    noise: {file: '${..map.file}', kind: variance}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_F217}
    subtract: [zodi217]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi353:
    used_in: [QU, IQU]
    frequency_ghz: 353
    fwhm_arcmin: 4.916
    map: {file: HFI_SkyMap_353-BPassCorrected_2048_R4.00_full.fits, url: '${dataset.variables.pla}${.file}'}
    noise: {file: '${..map.file}', kind: variance}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_F353}
    subtract: [zodi353, cib353]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi100_1:
    used_in: [I]
    frequency_ghz: 100
    fwhm_arcmin: 9.659
    map: {file: '${horn_file:map,100-1,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,100-1,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.414}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_100-1A, BANDPASS_100-1B], url: '${dataset.variables.pla_documents}${.file}'}
    subtract: [zodi100]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi100_2:
    used_in: [I]
    frequency_ghz: 100
    fwhm_arcmin: 9.659
    map: {file: '${horn_file:map,100-2,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,100-2,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.414}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_100-2A, BANDPASS_100-2B]}
    subtract: [zodi100]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi100_3:
    used_in: [I]
    frequency_ghz: 100
    fwhm_arcmin: 9.659
    map: {file: '${horn_file:map,100-3,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,100-3,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.414}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_100-3A, BANDPASS_100-3B]}
    subtract: [zodi100]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi100_4:
    used_in: [I]
    frequency_ghz: 100
    fwhm_arcmin: 9.659
    map: {file: '${horn_file:map,100-4,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,100-4,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.414}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_100-4A, BANDPASS_100-4B]}
    subtract: [zodi100]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi143_1:
    used_in: [I]
    frequency_ghz: 143
    fwhm_arcmin: 7.22
    map: {file: '${horn_file:map,143-1,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,143-1,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.85}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_143-1A, BANDPASS_143-1B]}
    subtract: [zodi143]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi143_2:
    used_in: [I]
    frequency_ghz: 143
    fwhm_arcmin: 7.22
    map: {file: '${horn_file:map,143-2,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,143-2,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:2.1}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_143-2A, BANDPASS_143-2B]}
    subtract: [zodi143]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi143_3:
    used_in: [I]
    frequency_ghz: 143
    fwhm_arcmin: 7.22
    map: {file: '${horn_file:map,143-3,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,143-3,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:2.03}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_143-3A, BANDPASS_143-3B]}
    subtract: [zodi143]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi143_4:
    used_in: [I]
    frequency_ghz: 143
    fwhm_arcmin: 7.22
    map: {file: '${horn_file:map,143-4,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,143-4,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.88}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_143-4A, BANDPASS_143-4B]}
    subtract: [zodi143]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi143_5:
    used_in: [I]
    frequency_ghz: 143
    fwhm_arcmin: 7.22
    map: {file: '${horn_file:map,143-5,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,143-5,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.68}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_143-5}
    subtract: [zodi143]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi143_6:
    used_in: [I]
    frequency_ghz: 143
    fwhm_arcmin: 7.22
    map: {file: '${horn_file:map,143-6,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,143-6,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.6}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_143-6}
    subtract: [zodi143]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi143_7:
    used_in: [I]
    frequency_ghz: 143
    fwhm_arcmin: 7.22
    map: {file: '${horn_file:map,143-7,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,143-7,2048}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.75}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_143-7}
    subtract: [zodi143]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi217_1:
    used_in: [I]
    frequency_ghz: 217
    fwhm_arcmin: 4.9
    map: {file: '${horn_file:map,217-1,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,217-1,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.414}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_217-1}
    subtract: [zodi217]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi217_2:
    used_in: [I]
    frequency_ghz: 217
    fwhm_arcmin: 4.9
    map: {file: '${horn_file:map,217-2,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,217-2,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.414}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_217-2}
    subtract: [zodi217]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi217_3:
    used_in: [I]
    frequency_ghz: 217
    fwhm_arcmin: 4.9
    map: {file: '${horn_file:map,217-3,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,217-3,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.414}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_217-3}
    subtract: [zodi217]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi217_4:
    used_in: [I]
    frequency_ghz: 217
    fwhm_arcmin: 4.9
    map: {file: '${horn_file:map,217-4,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,217-4,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.414}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_217-4}
    subtract: [zodi217]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi217_5:
    used_in: [I]
    frequency_ghz: 217
    fwhm_arcmin: 4.9
    map: {file: '${horn_file:map,217-5,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,217-5,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_217-5A, BANDPASS_217-5B]}
    subtract: [zodi217]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi217_6:
    used_in: [I]
    frequency_ghz: 217
    fwhm_arcmin: 4.9
    map: {file: '${horn_file:map,217-6,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,217-6,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_217-6A, BANDPASS_217-6B]}
    subtract: [zodi217]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi217_7:
    used_in: [I]
    frequency_ghz: 217
    fwhm_arcmin: 4.9
    map: {file: '${horn_file:map,217-7,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,217-7,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_217-7A, BANDPASS_217-7B]}
    subtract: [zodi217]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi217_8:
    used_in: [I]
    frequency_ghz: 217
    fwhm_arcmin: 4.9
    map: {file: '${horn_file:map,217-8,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,217-8,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_217-8A, BANDPASS_217-8B]}
    subtract: [zodi217]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi353_1:
    used_in: [I]
    frequency_ghz: 353
    fwhm_arcmin: 4.916
    map: {file: '${horn_file:map,353-1,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,353-1,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_353-1}
    subtract: [zodi353, cib353]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi353_2:
    used_in: [I]
    frequency_ghz: 353
    fwhm_arcmin: 4.916
    map: {file: '${horn_file:map,353-2,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,353-2,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_353-2}
    subtract: [zodi353, cib353]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi353_3:
    used_in: [I]
    frequency_ghz: 353
    fwhm_arcmin: 4.916
    map: {file: '${horn_file:map,353-3,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,353-3,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.414}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_353-3A, BANDPASS_353-3B]}
    subtract: [zodi353, cib353]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi353_4:
    used_in: [I]
    frequency_ghz: 353
    fwhm_arcmin: 4.916
    map: {file: '${horn_file:map,353-4,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,353-4,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.414}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_353-4A, BANDPASS_353-4B]}
    subtract: [zodi353, cib353]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi353_5:
    used_in: [I]
    frequency_ghz: 353
    fwhm_arcmin: 4.916
    map: {file: '${horn_file:map,353-5,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,353-5,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.414}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_353-5A, BANDPASS_353-5B]}
    subtract: [zodi353, cib353]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi353_6:
    used_in: [I]
    frequency_ghz: 353
    fwhm_arcmin: 4.916
    map: {file: '${horn_file:map,353-6,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,353-6,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:1.414}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: [BANDPASS_353-6A, BANDPASS_353-6B]}
    subtract: [zodi353, cib353]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi353_7:
    used_in: [I]
    frequency_ghz: 353
    fwhm_arcmin: 4.916
    map: {file: '${horn_file:map,353-7,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,353-7,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_353-7}
    subtract: [zodi353, cib353]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi353_8:
    used_in: [I]
    frequency_ghz: 353
    fwhm_arcmin: 4.916
    map: {file: '${horn_file:map,353-8,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,353-8,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_353-8}
    subtract: [zodi353, cib353]
    zodiacal_light: ${dataset.variables.zodiacal_light}
  hfi545_1:
    used_in: [I, IQU]
    frequency_ghz: 545
    fwhm_arcmin: 4.675
    map: {file: '${horn_file:map,545-1,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,545-1,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:3.2}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_545-1}
    subtract: [zodi545, cib545]
    zodiacal_light: ${dataset.variables.zodiacal_light}
    gain: 0.99145
  hfi545_2:
    used_in: [I, IQU]
    frequency_ghz: 545
    fwhm_arcmin: 4.675
    map: {file: '${horn_file:map,545-2,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,545-2,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:3.25}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_545-2}
    subtract: [zodi545, cib545]
    zodiacal_light: ${dataset.variables.zodiacal_light}
    gain: 1.00487
  hfi545_4:
    used_in: [I, IQU]
    frequency_ghz: 545
    fwhm_arcmin: 4.675
    map: {file: '${horn_file:map,545-4,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,545-4,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:3.05}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_545-4}
    subtract: [zodi545, cib545]
    zodiacal_light: ${dataset.variables.zodiacal_light}
    gain: 1.00830
  hfi857_1:
    used_in: [I, IQU]
    frequency_ghz: 857
    fwhm_arcmin: 4.216
    map: {file: '${horn_file:map,857-1,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,857-1,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:9.8}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_857-1}
    subtract: [zodi857, cib857]
    zodiacal_light: ${dataset.variables.zodiacal_light}
    gain: fit
  hfi857_2:
    used_in: [I, IQU]
    frequency_ghz: 857
    fwhm_arcmin: 4.216
    map: {file: '${horn_file:map,857-2,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,857-2,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:10.6}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_857-2}
    subtract: [zodi857, cib857]
    zodiacal_light: ${dataset.variables.zodiacal_light}
    gain: fit
  hfi857_3:
    used_in: [I, IQU]
    frequency_ghz: 857
    fwhm_arcmin: 4.216
    map: {file: '${horn_file:map,857-3,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,857-3,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:10.3}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_857-3}
    subtract: [zodi857, cib857]
    zodiacal_light: ${dataset.variables.zodiacal_light}
    gain: fit
  hfi857_4:
    used_in: [I, IQU]
    frequency_ghz: 857
    fwhm_arcmin: 4.216
    map: {file: '${horn_file:map,857-4,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}'}
    noise: {file: '${horn_file:rms,857-4,4096}', unit: '${dataset.variables.unit}', frame: '${dataset.variables.frame}', kind: rms, scale: '${inverse:8.0}'}
    bandpass: {file: '${dataset.variables.rimo}', hdu: BANDPASS_857-4}
    subtract: [zodi857, cib857]
    zodiacal_light: ${dataset.variables.zodiacal_light}
    gain: fit
  firas857:
    used_in: [I, IQU]
    frequency_ghz: 857.06
    fwhm_arcmin: 420
    nside: 16
    map: {file: '${dataset.variables.spectra}', format: firas, frame: galactic, url: '${dataset.variables.lambda}cobe/hpx_firas/destriped_spectra/${.file}'}
    noise: {file: '${dataset.variables.c_vector}', kind: firas, url: '${dataset.variables.lambda}cobe/hpx_firas/c_vector/${.file}'}
    zodiacal_light: firas
  firas1251:
    used_in: [I, IQU]
    frequency_ghz: 1251.58
    fwhm_arcmin: 420
    nside: 16
    map: {file: '${dataset.variables.spectra}', format: firas, frame: galactic}
    noise: {file: '${dataset.variables.c_vector}', kind: firas}
    zodiacal_light: firas
  firas1809:
    used_in: [I, IQU]
    frequency_ghz: 1809.35
    fwhm_arcmin: 420
    nside: 16
    map: {file: '${dataset.variables.spectra}', format: firas, frame: galactic}
    noise: {file: '${dataset.variables.c_vector}', kind: firas}
    zodiacal_light: firas
  firas2081:
    used_in: [I, IQU]
    frequency_ghz: 2081.44
    fwhm_arcmin: 420
    nside: 16
    map: {file: '${dataset.variables.spectra}', format: firas, frame: galactic}
    noise: {file: '${dataset.variables.c_vector}', kind: firas}
    zodiacal_light: firas
  firas2135:
    used_in: [I, IQU]
    frequency_ghz: 2135.85
    fwhm_arcmin: 420
    nside: 16
    map: {file: '${dataset.variables.spectra}', format: firas, frame: galactic}
    noise: {file: '${dataset.variables.c_vector}', kind: firas}
    zodiacal_light: firas
  firas2802:
    used_in: [I, IQU]
    frequency_ghz: 2802.46
    fwhm_arcmin: 420
    nside: 16
    map: {file: '${dataset.variables.spectra}', format: firas, frame: galactic}
    noise: {file: '${dataset.variables.c_vector}', kind: firas}
    zodiacal_light: firas
maps:
  cii: {file: '${dataset.variables.spectra}', format: firas_line, ghz: 1900.5, frame: galactic, fwhm_arcmin: 420, used_in: [I, IQU]}
  cib353:
    used_in: [I, IQU]
    file: COM_CompMap_CIB-GNILC-F353_2048_R2.00.fits
    url: ${dataset.variables.pla}${.file}
    column: 0
    frame: galactic
    fwhm_arcmin: 5
  cib545:
    used_in: [I, IQU]
    file: COM_CompMap_CIB-GNILC-F545_2048_R2.00.fits
    url: ${dataset.variables.pla}${.file}
    column: 0
    frame: galactic
    fwhm_arcmin: 5
  cib857:
    used_in: [I, IQU]
    file: COM_CompMap_CIB-GNILC-F857_2048_R2.00.fits
    url: ${dataset.variables.pla}${.file}
    column: 0
    frame: galactic
    fwhm_arcmin: 5
  # Each of these that is there replaces the model of zodiacal light in its horns.
  zodi100: {file: zodi_100.fits, optional: true, used_in: [I, IQU]}
  zodi143: {file: zodi_143.fits, optional: true, used_in: [I, IQU]}
  zodi217: {file: zodi_217.fits, optional: true, used_in: [I, IQU]}
  zodi353: {file: zodi_353.fits, optional: true, used_in: [I, IQU]}
  zodi545: {file: zodi_545.fits, optional: true, used_in: [I, IQU]}
  zodi857: {file: zodi_857.fits, optional: true, used_in: [I, IQU]}
