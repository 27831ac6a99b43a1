"""The commands. Each imports torch only once its arguments are parsed."""
