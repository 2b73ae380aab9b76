operator:
  # No images are published yet: name your own builds here and under `engine`.
  image: specfleet-operator:0.1.0
  # Seconds between two control passes over a resource.
  interval: 5
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 512Mi}

engine:
  # For resources that name no image. Running pods keep theirs until they must roll anyway.
  image: specfleet-engine:0.1.0
  # What `spec.image` may name: exact references, or patterns such as registry.example.com/ml/engine:*
  allowedImages: []
