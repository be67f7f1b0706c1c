"""The shipped methods, one package each. They use only what is also available to a user's own code."""
