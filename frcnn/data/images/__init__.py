"""Reading image files and arrays as upright 8-bit RGB pixels."""
