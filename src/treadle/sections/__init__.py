"""The typed blocks of keys that recipes, shapes, campaigns and searches are made of."""
