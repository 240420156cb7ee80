"""Annotation files and folders to records."""
