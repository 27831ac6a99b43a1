"""Finding the files of a dataset: folders, zips, downloads, the label format and each label's image."""
