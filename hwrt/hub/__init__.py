"""The Hugging Face hub and its caches, for models of any format."""
