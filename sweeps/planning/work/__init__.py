"""What a results folder still lacks of a plan, and why."""
