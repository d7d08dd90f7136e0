"""Data for toy studies, whose truth is known. Nothing here is meant for a real model."""
