"""SmolLM2, a Llama-style model whose layers are stacked for `scan`."""
