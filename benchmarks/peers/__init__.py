"""One job written for three other frameworks, for `benchmarks.speed` to measure beside reweigh.

The job blends the six scores in each event, holds them until the label comes, and updates the weights by the
whitepaper's rule. Weights are kept per partition, which needs no repartitioning and so favours the peers.
"""
