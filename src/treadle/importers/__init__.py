"""Other trainers' files, translated into our own."""
