# An approximation: the Spider region is not published as a file.
ra_deg: [20, 80]
dec_deg: [-58, -15]
