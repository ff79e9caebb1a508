"""Compiling, storing and launching: one module for each back end."""
