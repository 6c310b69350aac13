"""Other people's code, by the names that recipes use. No file that treadle reads can load any."""
