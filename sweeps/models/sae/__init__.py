"""The files that sparse autoencoders' trainers write and their measures read."""
