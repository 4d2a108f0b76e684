"""Stores benchmark measurements by cohort (peer group), and the results of comparing them.

`members` stores each node's runs when a report arrives. The analysis task reads them through
`cache`, and saves what it finds through `results` and `suspects`. Features read `results`.
"""
