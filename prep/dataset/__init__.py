"""The dataset on storage: tars, indexes and the files that describe them."""
