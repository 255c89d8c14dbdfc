"""Modules that the environments need from JAX and gymnax."""
