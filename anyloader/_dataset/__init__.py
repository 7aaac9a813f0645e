"""`Dataset`, the contract that its sources keep, and the datasets made from other ones."""
