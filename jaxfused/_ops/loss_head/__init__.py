"""The output projection together with its loss, a chunk of tokens at a time.

Each device takes these steps, which `CrossEntropy.steps` in `cross_entropy.py` spells out:

1. It casts and pads its part of the kernel, once (`projection.py`).
2. It cuts its tokens into chunks (`chunks.py`), and takes steps 3 to 6 for each chunk.
3. One product makes the logits, and turns them into a few statistics for each token while they
   are in registers (`logits.py`, `kernels/logits.py`). For a gradient it also stores the masses,
   which are `exp(logit - peak)`.
4. The losses follow from the statistics.
5. The masses, less the target, are the logits' gradient up to one factor for each token.
6. Two more products give the gradients of the tokens and of the kernel (`projection.py`).

`linear_log_probs` (`log_probs.py`) stores no masses. In step 5 it makes the logits once more.

`linear_distillation_loss` (`distillation.py`) has two models. In step 3 each one's product stores
its log-probabilities (`kernels/gaps.py`), and steps 4 and 5 are passes over both (`comparing.py`).

Around these steps, `arguments.py` checks the call, `head.py` says how a mesh splits it, and
`reductions.py` weights and sums a loss and decides which pass makes its gradients.
"""
