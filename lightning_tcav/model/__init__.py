"""Model access: activations and gradients, leaving the model as it was."""
