"""The likelihoods of all the models that unitlik serves."""
