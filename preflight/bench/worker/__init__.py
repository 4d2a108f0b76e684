"""The benchmark worker: the code that puts load on the hardware, in the site's own Python.

The launcher sends these files to that Python as text. So they import only PyTorch, the standard
library and each other, by relative names. `boot` and `pipes` need no PyTorch, and the launcher
imports them too. The worker only times and compares; the launcher evaluates the results.
"""
