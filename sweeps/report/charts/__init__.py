"""A report's pictures. Only `drawing` and the modules that use it import matplotlib, and only when they are asked."""
