"""What the missing work will take: memory, disk, time and money."""
