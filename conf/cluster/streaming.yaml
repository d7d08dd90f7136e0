schedule: streaming
