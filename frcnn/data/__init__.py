"""From a dataset folder to padded batches."""
