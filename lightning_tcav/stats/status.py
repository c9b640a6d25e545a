"""The values of a result's `status` column."""

OK = "ok"

# Measured, with a caveat.
CONFLICT = "score opposes effect"
NOT_LEARNABLE = "not learnable"
CONSTANT_GRADIENT = "constant gradient"

# Not measured: the row's figures are NaN.
NO_EXAMPLES = "no examples"
NO_VARIATION = "never varies within a class"
TOO_FEW = "too few concept examples"
NO_DIRECTION = "same activations as negatives"
ZERO_GRADIENTS = "zero gradients"
NON_FINITE_ACTIVATIONS = "non-finite activations"
NON_FINITE_GRADIENTS = "non-finite gradients"
