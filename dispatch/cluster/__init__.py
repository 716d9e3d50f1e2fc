"""How many workers each pool has, and which nodes, devices and cores they get."""
