"""SmolLM2, a Llama-style model: with stacked layers for `scan`, and with a key-value cache."""
