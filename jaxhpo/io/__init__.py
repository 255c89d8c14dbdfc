"""Reading of files into a DataFrame and its schema."""
