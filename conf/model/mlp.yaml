memory: 0
