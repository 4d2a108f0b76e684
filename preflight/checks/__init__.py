"""The checks of a node. Any function in this package that is marked `@check` is one."""
