"""The loaders for torch and for JAX. Each module imports its own framework, and no other."""
