"""A plan in other tools' words."""
