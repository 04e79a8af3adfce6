"""What lies beyond the samples: edge samples made from them, runs of calls, and FP32's own near ties."""
