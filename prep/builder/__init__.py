"""Planning a build and running it."""
