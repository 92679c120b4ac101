"""The statistics of the step `cost_options`.

Processes differ in speed by more than any option costs, and so do moments. So each process is compared with
itself before its option was switched on, and that change with the change of a process that ran in turns with
it and switched nothing on. A block has one process for each option, and blocks are the independent trials.
"""

import math
import statistics

# Student's t for a 95% interval, by degrees of freedom. Between two entries the wider one serves.
STUDENT = {1: 12.71, 2: 4.31, 3: 3.19, 4: 2.78, 5: 2.58, 6: 2.45, 8: 2.31, 12: 2.18, 20: 2.09, 40: 2.03}


def trimmed_mean(values):
    cut = len(values) // 5
    return statistics.fmean(sorted(values)[cut : len(values) - cut])


def step_seconds(turns):
    """Leaves out the machine's hiccups. Turns with a window of tracing are rare too, and must keep their weight."""
    groups = [[turn["seconds"] for turn in turns if turn["traced"] == traced] for traced in (False, True)]
    return sum(len(group) * trimmed_mean(group) for group in groups if group) / len(turns)


def costs(blocks, control):
    """Each option's cost as a fraction of a step, and the half-width of their 95% intervals, if it is known."""
    options = list(blocks[0])
    changes = [
        {
            name: math.log(step_seconds(own["after"]) / step_seconds(own["before"]))
            for name, own in block.items()
        }
        for block in blocks
    ]
    means = {name: statistics.fmean(block[name] for block in changes) for name in options}
    found = {name: math.expm1(means[name] - means[control]) for name in options if name != control}
    if len(blocks) < 2:
        return found, None
    # What neither the option nor the block explains is noise.
    squares = 0
    for block in changes:
        rest = [block[name] - means[name] for name in options]
        squares += len(rest) * statistics.pvariance(rest)
    freedom = (len(blocks) - 1) * (len(options) - 1)
    student = STUDENT[max(entry for entry in STUDENT if entry <= freedom)]
    return found, student * math.sqrt(2 * squares / freedom / len(blocks))
