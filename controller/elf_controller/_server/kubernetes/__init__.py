"""A controller as one of a StatefulSet's two Pods: one leads, and the other stands by. Start at `candidate.py`.

The Lease only says whose turn it is. What keeps two from deciding for one job is the compare-and-swap in `mirror.py`.
"""
