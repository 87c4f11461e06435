encoder: [64]
memory: 64
memory_type: lstm
hidden: [64]
