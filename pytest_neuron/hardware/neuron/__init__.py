"""AWS Neuron devices: how they are found, placed and pinned, and who holds their cores."""
