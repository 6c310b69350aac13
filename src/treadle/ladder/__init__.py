"""Scaling ladders: small runs, the law that they follow, and a forecast of the large one."""
