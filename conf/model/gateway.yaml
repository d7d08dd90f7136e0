name: starter://gateway
precision: float32
