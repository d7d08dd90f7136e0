"""What a plan refuses or removes before anything runs."""
