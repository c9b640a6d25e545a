"""Training a concept out of a model, from outside its `training_step`."""
