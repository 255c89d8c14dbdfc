"""The fit engine: turns configurations into validation scores, never paying twice for a fit."""
