"""distrib on its embedded register."""

from benchmarks.compare.systems.distrib_agents import agents


def running(folder, nodes):
    return agents(folder, nodes, f"sqlite:///{folder}/distrib.db")
