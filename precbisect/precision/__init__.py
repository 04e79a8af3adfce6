"""Which node runs in which format, and the graphs that say so."""
