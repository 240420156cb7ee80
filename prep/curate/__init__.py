"""Scoring and selecting the samples of a built dataset."""
