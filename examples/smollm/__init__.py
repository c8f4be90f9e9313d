"""SmolLM2 answers a prompt, from the plain decoder in `jaxquant.models`."""
