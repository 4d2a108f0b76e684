"""Finds stragglers: parts that are slower than their peers, their baseline or a published floor.

docs/reference/stragglers.md gives the rule. The code applies it in this order:

    cohorts          groups comparable measurements, and reduces a run's samples to one speed
    baselines        adds the run to the part's history
    cohort_arrays    lays out all the histories of a cohort as arrays
    version_effects  estimates what each node's software does to its speed
    thresholds       measures the healthy peers, and the speeds that degrade or block each part
    detection        names the parts that are under a threshold, and raises alerts

`checksums` compares results instead of speeds, and `offline` applies both rules without a server.

A *speed* is the logarithm of a measured value, signed so that higher is better. A *shortfall* or
a *margin* is a difference of two speeds, and so stands for a ratio: 0.05 is a loss of about 5%.
"""
