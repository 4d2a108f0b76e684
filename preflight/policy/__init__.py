"""The rules that turn a node's reports into its state, and into a decision to drain it.

    reports -> evidence -> problems -> verdict: state and admission
                                    -> decide(): drain or undrain

Nothing here does any I/O, so the server and an agent without a server apply the same rules.
"""
