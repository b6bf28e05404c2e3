"""The parts of gpu.py. `plan`, `report` and `running` serve its own process, and import no JAX."""
