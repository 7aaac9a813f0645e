"""Which rows make up each step: orders, the cut into steps, plans, and the saved position."""
