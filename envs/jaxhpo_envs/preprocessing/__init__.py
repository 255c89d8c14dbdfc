"""Parsing, splitting and encoding of in-memory tables."""
