# STUB: delete this folder with its stubs
