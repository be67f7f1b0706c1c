"""Many runs from one gin file."""
