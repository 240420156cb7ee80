"""Whether a selection trains a better model than another, judged from stored embeddings."""
