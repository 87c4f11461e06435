symmetric: true
