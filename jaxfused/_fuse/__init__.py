"""The machinery of `fuse`, which knows no op.

1. `tracing.py` traces the user's function to a jaxpr.
2. `graph.py` turns a jaxpr into a graph in which calls are inlined, and `constants.py` says which
   of its values are plain numbers.
3. `plan.py` offers each value to the rules, from the results back to the arguments, so that the
   largest match comes first.
4. A rule reads the graph through `terms.py`, which hides broadcasts and casts and keeps track of
   axes, and `forms.py`, which hides the order of factors and addends. It answers with a
   `Replacement` (`replacement.py`).
5. `run.py` evaluates the plan, and does the same for the bodies of loops and other calls.

Each family of ops keeps its rules in its own `patterns.py`, and `_ops/fuse.py` lists them.
"""
