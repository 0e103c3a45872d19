"""`measure` and `certify` for Keras models, through the proofs in `bounds`."""
