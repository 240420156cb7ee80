"""Running tasks in workers that can be killed, on this machine or on Ray."""
