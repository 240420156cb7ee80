"""Folders and tars whose captions lie beside their media."""
