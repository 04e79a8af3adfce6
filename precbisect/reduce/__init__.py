"""Cutting a small failing model out of a large one."""
