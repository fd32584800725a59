# A HEALPix map in which 1 keeps a pixel.
file: ???
column: null
