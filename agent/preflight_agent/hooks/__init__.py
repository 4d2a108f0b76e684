"""Both ends of Slurm's hooks.

`client`, `drain` and `admission` are installed as stand-alone scripts, which Slurm runs through the
wrapper in deploy/bin. They import only the standard library. `listener` and `gate` run inside the
agent, and answer them.
"""
