schedule: staged
