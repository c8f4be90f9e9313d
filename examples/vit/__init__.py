"""ViT-B/16, a vision transformer."""
