"""How the torch loader works under Lightning, Fabric and Accelerate.

Lightning imports this package in every program that makes a `Trainer`, whatever its loaders are.
So nothing here imports the rest of the loader, or a trainer that the program has not imported.
"""
