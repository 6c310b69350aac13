"""`treadle doctor`: what this machine has, and whether its fast paths compute what they should."""
