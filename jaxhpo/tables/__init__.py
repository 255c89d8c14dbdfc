"""From a file to a tested model: held-out rows, the saved model, and its predictions."""
