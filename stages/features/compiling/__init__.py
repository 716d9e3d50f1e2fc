"""Compiling a model's blocks, without a request ever waiting for it.

`torch.compile` stops the caller for each new shape. Here a block runs eagerly instead, while
another process compiles it ahead of time (`build`) into a folder that all workers share (`cache`).
The weights are inputs of the compiled code and its lengths are symbols, so one *compiled block*
serves every block of a kind at nearly every size. `blocks` switches over once a compiled block has
been seen to agree with the eager one.

`units` says what is compiled. A whole network counts as one block, and is compiled for each size.
"""
