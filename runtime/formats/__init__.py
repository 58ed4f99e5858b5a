"""The files that the runtime writes: models, and the safetensors that they are stored in."""
