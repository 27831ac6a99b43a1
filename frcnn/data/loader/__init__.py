"""Making padded batches from records: sampling, augmentation, tiles and worker processes."""
