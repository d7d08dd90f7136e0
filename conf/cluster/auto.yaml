schedule: auto
