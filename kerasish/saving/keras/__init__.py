"""Reading what other versions of Keras wrote."""
