"""The filters that boxes pass through. They know nothing of files, logging or the network."""
