"""The length of the shortest path between every pair of nodes, by Floyd and Warshall."""

import numpy as np


def shortest_paths(distance):
    np.fill_diagonal(distance, 0)
    for via in range(len(distance)):
        np.minimum(distance, np.add.outer(distance[:, via], distance[via]), out=distance)
    return distance


def inputs():
    return (np.random.default_rng(0).integers(1, 1000, (66, 66), dtype=np.int32),)
