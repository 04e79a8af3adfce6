"""Choosing pins: the bisection itself, and the stages that drive it on the emulator and the engine."""
