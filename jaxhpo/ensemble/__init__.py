"""From the trials of a search to its final model."""
