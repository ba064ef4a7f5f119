"""distrib on its embedded register."""

from benchmarks.systems.distrib_agents import agents

SIZES = (10,)


def running(folder, nodes):
    return agents(folder, nodes, f"sqlite:///{folder}/distrib.db")
