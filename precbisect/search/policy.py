"""The thresholds that steer the search, with their reasons."""

# A plan that only just passes fails on the next sample or GPU, so bisection aims at this share of the
# allowance.
MARGIN = 0.8
# Pins are removed one at a time only up to this count: on the emulator, and where each trial is a build.
MOST_SINGLE_TRIALS = 48
MOST_SINGLE_BUILDS = 8
# An error under this size counts as spread over the whole model, unless so few suspects remove it.
SPREAD_ERROR = 0.2
FEW_NODES = 32
# Such an error is often twice as large on fresh samples, so its plan aims at this share of the allowance.
SPREAD_MARGIN = 0.5
# An engine with less than this share of the emulator's error did not compute in FP16.
FP32_LIKE = 1 / 20
# The samples that failed a trial come first, so this many cover the faults that differ between samples.
MOST_INSPECTED_SAMPLES = 8
# Pins are nearly free up to this share of a model's work, or up to this much work, which a GPU does in less
# time than it takes to start a kernel.
FREE_SHARE = 0.001
FREE_WORK = 2e5

# FP16 sums make an engine err up to about three times as much as the emulator. Beyond this factor, and this
# error, something else is wrong.
GROSS_FACTOR = 4
GROSS_ERROR = 0.03

# From so many multiply-adds in a sample, the emulator's last checks take long enough to start the build
# beside them.
OVERLAP_MULTIPLY_ADDS = 2e9

# A slowdown up to this is not worth more builds, and no more than this many are spent on one.
TOLERATED_SLOWDOWN = 1.05
MOST_SPEED_BUILDS = 6
# Each engine is timed this often, and its median counts. Timings differ more between loads than within one.
TIMING_TURNS = 5
# Median timings of one plan mostly differ by about 1%, and at times by 3%.
FASTER_BELOW = 0.98
# Below this, a difference is launch jitter.
JITTER_MS = 0.005
