"""All that is known of past releases: how their results folders are read, and brought to the present format."""
