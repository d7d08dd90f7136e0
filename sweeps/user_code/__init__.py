"""What the user's own components depend on: the code that was loaded, and the files that it reads."""
