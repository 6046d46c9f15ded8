"""Models that read a whole text at once: for embeddings, and for reranking."""
