"""The command line. PyTorch is imported only after the arguments are parsed, so that `--help` is quick."""
