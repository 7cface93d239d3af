"""SmolLM2 in Flax NNX: run `generate`, `perplexity` or `finetune` with `python -m`."""
