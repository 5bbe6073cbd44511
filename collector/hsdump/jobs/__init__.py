"""Long-running work: dumping, generating and feeding, on one machine or on a cluster.

It may import every package but `cli`.
"""
