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
# Outputs that were saved among the inputs show within this many samples.
MOST_COMPARED_SAMPLES = 256
# Pins are nearly free up to this share of a model's work, or up to this much work, which a GPU does in less
# time than it takes to start a kernel.
FREE_SHARE = 0.001
FREE_WORK = 2e5

# In FP32, a rewrite may move the outputs by less than one rounding to FP16 would. Where scores have a large
# common part, the reference's own rounding comes near that.
EXACT_ERROR = 5e-4

# FP16 sums make an engine err up to about three times as much as the emulator. Beyond this factor, and this
# error, something else is wrong.
GROSS_FACTOR = 4
GROSS_ERROR = 0.03
# A shorter sum in FP16 errs little more than rounding its result does.
DEEP_SUM = 256
# With no engine to ask, a product is pinned if its FP16 sums alone would use this share of the allowance.
# Engines have erred three times as much as was emulated. SUMS_COST caps these pins' share of the work.
SUMS_ERROR_SHARE = 0.2
SUMS_COST = 0.05
# Emulated FP16 sums are believed if they give at least this share of the error that rounding leaves
# unexplained.
EXPLAINED_SHARE = 0.5

# A node that magnifies its input's rounding magnifies that of the nodes before it too, but less surely with
# each step back.
UPSTREAM_DECAY = 0.6
# Beyond this, one error is as bad as another. Marking a tensor hides a fusion fault from the trace, so the
# nodes beside it get this score too.
WORST_SCORE = 10.0

# About how many multiply-adds a GPU does in the time that it takes to move one value.
MULTIPLY_ADDS_PER_VALUE = 50
# A pin between the two MatMuls of an attention block breaks its fused kernel, which multiplies its cost.
BROKEN_FUSION = 4

# A slowdown up to this is not worth more builds, and no more than this many are spent on one.
TOLERATED_SLOWDOWN = 1.05
MOST_SPEED_BUILDS = 6
# Each engine is timed this often, and its median counts. Timings differ more between loads than within one.
TIMING_TURNS = 5
# Median timings of one plan mostly differ by about 1%, and at times by 3%.
FASTER_BELOW = 0.98
# Below this, a difference is launch jitter.
JITTER_MS = 0.005
