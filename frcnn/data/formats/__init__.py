"""One module for each annotation format. `table.py` lists them."""
