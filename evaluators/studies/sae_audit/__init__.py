"""An audit of SAEs of toy models. It is calibrated for widths of 8 to 24 only."""
