"""One module for each analysis: turn it into jobs, share them out, store what returns."""
