adaptive: true
