"""Engines: what turns requests into replies."""
