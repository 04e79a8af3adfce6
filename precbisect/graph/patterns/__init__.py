"""The shapes that recur in graphs: norms, attention and repeated blocks. They follow from ops, not names."""
