# Not a choice. Two mounts of ring.yaml would share their groups, and one would silently lose its
# values. Each lists this empty file at the same place, so Hydra refuses the second.
