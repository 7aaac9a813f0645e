"""Which rows make up each step: schedules, the cut into steps, and plans."""
