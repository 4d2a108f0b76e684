"""From reports to a node's problems, its verdict and its drain. Nothing here does any I/O.

reports -> evidence -> problems -> verdict
                               -> decide() -> drain or undrain
"""
