"""Annotation files and folders to numbered rows."""
