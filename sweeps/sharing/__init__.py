"""A results folder that repeats itself: what it keeps of its project, putting that back, and bundles for others."""
