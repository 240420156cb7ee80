"""Where a dataset's columns are kept, and what types they have. Curation and the loader both read them."""
