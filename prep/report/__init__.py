"""A page that shows a built dataset."""
