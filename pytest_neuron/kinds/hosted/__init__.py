"""What the kinds have in common whose servers SageMaker hosts."""
