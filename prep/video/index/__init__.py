"""What packets and headers say about frames, before any is decoded."""
