"""Speed beside other loaders. Run each from the checkout: `python -m benchmarks.images --help`."""
