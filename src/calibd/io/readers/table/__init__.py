"""Tables of spectra in delimited text and workbooks, with a spectrum in each row or column."""
