"""The values of a step and the arguments of a call: their names, dtypes and shapes, and the checks on them."""
