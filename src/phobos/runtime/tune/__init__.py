"""Chooses the tuned constants, from a kept result or by timing the variants.

request, tuner             the question, and the steps to its answer
results                    answers that are kept
search, occupancy, race    which variants to time, and how to rank them
sandbox                    copies of the arguments to time them on
agreement, comparing       the check that they compute the same
progress                   the progress bar
"""
