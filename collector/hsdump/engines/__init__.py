"""The engines that compute states, vLLM and Transformers, and their start-up proofs.

It may import `common`, `store` and `prepare`.
"""
