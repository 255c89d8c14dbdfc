"""Studies: directories with a SQLite database from which a search can be resumed."""
