"""Choosing cures: the loop, its steps and policy, and the bisection itself."""
