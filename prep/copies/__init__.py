"""Telling which samples show the same picture."""
